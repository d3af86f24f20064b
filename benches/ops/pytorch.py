#!/usr/bin/env python3
"""Sets the attention rows of the `ops` benchmark beside PyTorch's flash attention and cuDNN's.

    python3 benches/ops/pytorch.py cargo bench --bench ops -- attention

It fails if a forward and backward pass in bf16 has less than 0.9 of flash attention's speed.
"""

import re
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ROW = r"attention bf16 (\d+) x (\d+) x (\d+) x (\d+): forward (\S+) us, with backward (\S+) us"
CALLS = 8


def microseconds(work: Callable[[], object]) -> float:
    """The device's time, as the benchmark takes it. A graph keeps Python's own time out of it."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(CALLS):
            work()
    rounds = []
    for _ in range(12):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        rounds.append(start.elapsed_time(end) * 1e3 / CALLS)
    return statistics.median(rounds)


def compare(shape: list[int], ours: list[float]) -> float:
    """Prints the rows of one shape, and returns our speed beside flash attention's."""
    q, k, v, dy = (torch.empty(shape, device="cuda", dtype=torch.bfloat16).uniform_(-1, 1) for _ in range(4))
    inputs = [tensor.requires_grad_() for tensor in (q, k, v)]

    def attend() -> torch.Tensor:
        return scaled_dot_product_attention(*inputs, is_causal=True)

    speeds = []
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend):
            theirs = microseconds(attend), microseconds(lambda: torch.autograd.grad(attend(), inputs, dy))
        speeds.append(theirs[1] / ours[1])
        print(
            f"{backend.name:16} {shape}: forward {theirs[0]:.1f} us, with backward {theirs[1]:.1f} us;"
            f" gpulane's speed is {theirs[0] / ours[0]:.2f}x and {speeds[-1]:.2f}x"
        )
    return speeds[0]


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    said = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"{said}PyTorch {torch.__version__}")
    with torch.cuda.stream(torch.cuda.Stream()):
        speeds = [compare([*map(int, row[:4])], [*map(float, row[4:])]) for row in re.findall(ROW, said)]
    if min(speeds, default=0) < 0.9:
        sys.exit("missed the target" if speeds else "the command printed no row of attention")


if __name__ == "__main__":
    main()
