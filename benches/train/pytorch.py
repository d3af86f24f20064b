#!/usr/bin/env python3
"""Runs examples/train and the same model in PyTorch, on one NVIDIA GPU.

    cargo build --release --example train
    python3 benches/train/pytorch.py target/release/examples/train README.md

PyTorch starts from the weights and batches that the example records. The script fails if any of the
first 20 losses differs by more than 1e-3, with one rank or with two NCCL ranks, or if the tiny
model's step is not at least twice as fast as PyTorch's in eager mode.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

COMPARED_STEPS = 20
TOLERANCE = 1e-3
ROUNDS = 7

# The flags, the steps in one timed round, and the least speed beside PyTorch in eager mode.
MODELS = {
    "tiny": (dict(layers=2, width=64, heads=2, context=32, batch=8), 50, 2.0),
    "larger": (dict(layers=6, width=384, heads=6, context=256, batch=64), 4, 0.0),
}


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        batch, context, width = x.shape
        parts = self.qkv(self.attention_norm(x)).split(width, dim=2)
        q, k, v = (part.view(batch, context, self.heads, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(y.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    """Its parameters come in the order of the example's flat buffer."""

    def __init__(self, layers, width, heads, context):
        super().__init__()
        self.bytes = nn.Embedding(256, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.final_norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 256, bias=False)

    def forward(self, windows):
        x = self.blocks(self.bytes(windows[:, :-1]) + self.places.weight)
        return F.cross_entropy(self.head(self.final_norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def run_example(arguments, flags, steps, ranks, folder):
    """The loss of each step, and the time at which the host had it."""
    command = [arguments.example, arguments.text, f"--steps={steps}", "--sample=0", f"--record={folder}"]
    command += [f"--{name}={value}" for name, value in flags.items()]

    def settings(rank):
        # NCCL takes ranks with different host ids for separate hosts, so they may share a GPU.
        nccl = dict(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        ours = dict(GPULANE_DEVICE="cuda", GPULANE_RANK=str(rank), GPULANE_SIZE=str(ranks), GPULANE_TIMEOUT="60")
        return os.environ | nccl | ours

    processes = [subprocess.Popen(command, env=settings(rank), stdout=subprocess.DEVNULL) for rank in range(ranks)]
    if any([process.wait() for process in processes]):
        sys.exit(f"the example failed: {' '.join(command)}")
    _, losses, seconds = np.loadtxt(folder / "steps.csv", delimiter=",", skiprows=1).T
    return losses, seconds


def time_pytorch(step, batches, round_steps):
    """The batches are on the GPU already, and the host waits only at the end of a round."""
    rounds = []
    for some in batches.split(round_steps):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for windows in some:
            step(windows)
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / round_steps)
    return statistics.median(rounds)


def run_pytorch(flags, round_steps, folder):
    """The first losses, and the seconds for a step in eager mode and as a CUDA graph."""
    with torch.device("cuda"):
        model = Gpt(flags["layers"], flags["width"], flags["heads"], flags["context"])
    weights = torch.from_numpy(np.fromfile(folder / "weights.f32", np.float32))
    sizes = [parameter.numel() for parameter in model.parameters()]
    for parameter, values in zip(model.parameters(), weights.split(sizes)):
        parameter.data.copy_(values.view_as(parameter))
    batches = torch.from_numpy(np.fromfile(folder / "batches.u8", np.uint8))
    batches = batches.view(-1, flags["batch"], flags["context"] + 1).cuda().long()
    optimizer = torch.optim.AdamW(model.parameters(), 0.2 / flags["width"], betas=(0.9, 0.99), fused=True)

    def step(windows):
        optimizer.zero_grad()
        loss = model(windows)
        loss.backward()
        optimizer.step()
        return loss.detach()

    losses = np.array([step(windows).item() for windows in batches[:COMPARED_STEPS]])
    eager = time_pytorch(step, batches[COMPARED_STEPS:], round_steps)

    optimizer.param_groups[0]["capturable"] = True
    graph, slot = torch.cuda.CUDAGraph(), batches[0].clone()
    with torch.cuda.graph(graph):
        step(slot)
    graphed = time_pytorch(lambda windows: (slot.copy_(windows), graph.replay()), batches[COMPARED_STEPS:], round_steps)
    return losses, eager, graphed


def compare(arguments, name, folder):
    """Prints one model's figures, and returns whether they meet the targets."""
    flags, round_steps, least_speed = MODELS[name]
    one, seconds = run_example(arguments, flags, COMPARED_STEPS + ROUNDS * round_steps, 1, folder / "one")
    ours = np.median(np.diff(seconds[COMPARED_STEPS - 1 :: round_steps])) / round_steps
    expected, eager, graphed = run_pytorch(flags, round_steps, folder / "one")
    two, _ = run_example(arguments, flags, COMPARED_STEPS, 2, folder / "two")
    errors = [np.abs(losses[:COMPARED_STEPS] - expected).max() for losses in (one, two)]

    print(f"\n{name}: " + " ".join(f"--{flag} {value}" for flag, value in flags.items()))
    print(f"  PyTorch's loss goes from {expected[0]:.4f} to {expected[-1]:.4f} in {COMPARED_STEPS} steps")
    print(f"  largest difference: {errors[0]:.1e} with one rank, {errors[1]:.1e} with two NCCL ranks")
    print(f"  gpulane             {ours * 1e3:8.3f} ms a step")
    for peer, theirs in ("PyTorch, eager", eager), ("PyTorch, CUDA graph", graphed):
        print(f"  {peer:19} {theirs * 1e3:8.3f} ms a step; gpulane's speed is {theirs / ours:.2f}x")
    return all(error <= TOLERANCE for error in errors) and eager / ours >= least_speed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", help="the built example")
    parser.add_argument("text", nargs="?", default=__file__, help="the text to train on (default: this script)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no NVIDIA GPU")
    # This is PyTorch's default. TF32 would round the factors of each product to 10 bits.
    torch.set_float32_matmul_precision("highest")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, f32")
    with tempfile.TemporaryDirectory() as folder:
        missed = [name for name in MODELS if not compare(arguments, name, Path(folder))]
    if missed:
        sys.exit(f"\nmissed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
