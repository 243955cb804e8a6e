"""Training steps on demand, so that processes under different tools can take turns.

Usage: steps.py gpt2|llama|llama-graph. It prints its pid. Then for each number on stdin, it takes that many
steps and prints their median in milliseconds. For a graph that is the GPU's time.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers


def gpt2() -> Callable[[], None]:
    """The step of torch_gpt2.py, which is bound by the host."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokens = torch.randint(0, 50257, (2, 128), device="cuda")

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()

    return step


def llama(in_graphs: bool) -> Callable[[], None]:
    """Two layers of a real size, which are bound by the GPU."""
    sizes = {"vocab_size": 8192, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=8)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
        tokens = torch.randint(0, config.vocab_size, (4, 1024))
    run = torch.compile(model, mode="reduce-overhead") if in_graphs else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        run(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def warm_timer(name: str) -> Callable[[], float]:
    """Gives a function that takes a step and returns its milliseconds."""
    torch.manual_seed(0)
    torch.autograd.set_detect_anomaly("DETECT_ANOMALY" in os.environ)
    step = gpt2() if name == "gpt2" else llama(name == "llama-graph")

    def timed() -> float:
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3

    def timed_on_gpu() -> float:
        """The step before it lets the host get ahead."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            step()
            event.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    for _ in range(10):
        timed()
    return timed_on_gpu if name == "llama-graph" else timed


if __name__ == "__main__":
    timer = warm_timer(sys.argv[1])
    print(os.getpid(), flush=True)
    for line in sys.stdin:
        print(statistics.median(timer() for _ in range(int(line))), flush=True)
