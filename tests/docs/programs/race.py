"""The program of docs/race.md: nothing makes the second stream wait for the first."""

from stream_work import COUNT, call, data, first, result, run, second

for _ in range(5):
    run("produce", first, data, COUNT)
    run("consume", second, data, result, COUNT)
    call("cuCtxSynchronize")
