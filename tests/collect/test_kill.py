"""--kill ends the program only when the last launch has all that the options ask for."""

import signal

import pytest

from harness import of_type, script

# On the mock the second launch takes far longer than the collector needs to count it.
SLOW_LAST_LAUNCH = """
scale = load("scale_and_count", image("captured.fatbin"))
data = upload(floats(1, 2, 3, 4))
launch(scale, data, 4)
IS_MOCK and during_launch(lambda: time.sleep(0.4))
launch(scale, data, 4)
time.sleep(1000)
"""


def last_launch(tracer, options, source=SLOW_LAST_LAUNCH):
    options = {"skip": 1, "count": 1, "kill": True} | options
    (launch,) = tracer.trace(script(source), options, {"MOCK_MAY_WAIT": "1"}, -signal.SIGTERM).launches
    assert launch["status"] == "ok"
    return launch


def test_the_call_returns(either_way):
    assert last_launch(either_way, {})["seq"] == 1


def test_its_capture_replays(driver):
    driver.log = driver.folder / "cap/log.jsonl"
    last_launch(driver, {"output": None, "capture": "cap"})
    assert "replayed 1 launch " in driver.kspy("replay", "cap").stdout


@pytest.mark.parametrize(("option", "field"), [("hash", "writes"), ("time", "gpu_duration_ns")])
def test_it_has_its_hashes_and_its_time(driver, option, field):
    assert last_launch(driver, {option: True})[field]


def test_it_has_its_values(mock):
    source = """
        divide, data = load(DIVIDE), upload(floats(2, 4))
        launch_divide(divide, data, data, 2, 1)
        during_launch(lambda: (time.sleep(0.4), upload(floats(7, 8), data)) and None)
        launch(divide, data, data, 2, floats(1))
        time.sleep(1000)
        """
    assert last_launch(mock, {"stats": True}, source)["args"][1]["data"]["after"]["max"] == 8


def test_a_launch_that_the_collector_has_yet_to_read_in_another_process_finishes_too(mock):
    source = """
        loaded, launching, launched = os.pipe(), os.pipe(), os.pipe()
        is_slow = os.fork() == 0
        function = load()
        def linger():
            os.write(launching[1], b"x"), os.read(launched[0], 1), time.sleep(1)
        if is_slow:
            os.read(loaded[0], 1)
            during_launch(linger)
        else:
            os.write(loaded[1], b"x"), os.read(launching[0], 1)
        launch(function, 0), os.write(launched[1], b"x")
        time.sleep(1000)
        """
    run = mock.trace(script(source), {"count": 1, "kill": True}, status=-signal.SIGTERM)
    assert [launch["status"] for launch in of_type(run.records, "launch")] == ["ok", "ok"]


def test_processes_that_are_always_inside_a_launch_are_neither_cut_short_nor_awaited_to_their_count(mock):
    source = """
        launching = os.pipe()
        is_slow = os.fork() == 0 or os.fork() == 0
        function = load()
        if is_slow:
            launch(function, 0), os.write(launching[1], b"x")
            during_launch(lambda: time.sleep(0.1))
        else:
            os.read(launching[0], 1), os.read(launching[0], 1)
        while is_slow:
            launch(function, 1)
        launch_tags(2000), time.sleep(1000)
        """
    run = mock.trace(script(source), {"count": 2000, "kill": True}, status=-signal.SIGTERM)
    launches = of_type(run.records, "launch")
    assert {launch["status"] for launch in launches} == {"ok"} and 2000 < len(launches) < 3000


def test_a_process_that_launches_while_anothers_last_launch_lasts_is_recorded_too(mock):
    source = """
        loaded, launching, launched = os.pipe(), os.pipe(), os.pipe()
        is_late = os.fork() == 0
        function = load()
        if is_late:
            os.write(loaded[1], b"x"), os.read(launching[0], 1), time.sleep(0.3)
        else:
            os.read(loaded[0], 1)
            during_launch(lambda: (os.write(launching[1], b"x"), os.read(launched[0], 1)) and None)
        launch(function, 0), os.write(launched[1], b"x")
        time.sleep(1000)
        """
    run = mock.trace(script(source), {"count": 1, "kill": True}, status=-signal.SIGTERM)
    assert [launch["status"] for launch in of_type(run.records, "launch")] == ["ok", "ok"]
