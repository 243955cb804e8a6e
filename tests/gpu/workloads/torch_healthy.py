"""Correct programs that look like races. Usage: torch_healthy.py CASE."""

import sys

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
main, side = torch.cuda.current_stream(), torch.cuda.Stream()
layers = [
    torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256), torch.nn.Dropout())
    for _ in range(3)
]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters())


def step(x, forward=model):
    optimizer.zero_grad()
    forward(x).square().mean().backward()
    optimizer.step()


def train(forward):
    for _ in range(5):
        step(torch.randn(64, 256, device="cuda"), forward)


def prefetching():
    """The next batch is copied on a stream of its own while this one is used."""
    data = TensorDataset(torch.randn(1280, 256))
    waiting = None
    for (batch,) in DataLoader(data, batch_size=64, num_workers=2, pin_memory=True, prefetch_factor=4):
        main.wait_stream(side)
        with torch.cuda.stream(side):
            ready, waiting = waiting, batch.cuda(non_blocking=True)
        if ready is not None:
            ready.record_stream(main)
            step(ready)


def ddp():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    train(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.2))
    torch.distributed.destroy_process_group()


def checkpointing():
    train(lambda x: checkpoint(model[1:], checkpoint(model[0], x, use_reentrant=False), use_reentrant=True))


def reduce_overhead():
    train(torch.compile(model, mode="reduce-overhead"))


def graph_with_dropout():
    """PyTorch fills its generator's seed on the capture's stream, and again on the replay's."""
    x, graph = torch.randn(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            model(x)
    graph.replay()
    torch.cuda.synchronize()


def rows():
    x, index = torch.zeros(128, 256, device="cuda"), torch.arange(128, device="cuda")
    weight = torch.randn(256, 256, device="cuda")
    for parts in (x.chunk(2), x.chunk(2, dim=1), (x[::2], x[1::2])):
        side.wait_stream(main)
        for _ in range(3):
            for stream, part in zip((main, side), parts, strict=True):
                with torch.cuda.stream(stream):
                    part.add_(1).copy_(part @ weight[: part.size(1), : part.size(1)])
        main.wait_stream(side)
    side.wait_stream(main)
    for stream, picked in zip((main, side), index.chunk(2), strict=True):
        with torch.cuda.stream(stream):
            x.index_fill_(0, picked, 1)
    main.wait_stream(side)


def backward_on_two_streams():
    def forward(x):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            left = model[0](x)
        right = model[1](x)
        main.wait_stream(side)
        left.record_stream(main)
        x.record_stream(side)
        return model[2](left + right)

    train(forward)


def libraries_with_streams():
    lstm = torch.nn.LSTM(256, 256, num_layers=3, bidirectional=True).cuda()
    train(lambda x: lstm(model(x).view(16, 4, 256))[0])
    matrices = torch.randn(8, 600, 600, device="cuda")
    torch.linalg.solve(matrices, matrices)
    torch.linalg.svd(matrices[0])


globals()[sys.argv[1]]()
torch.cuda.synchronize()
