#!/usr/bin/env python3
"""Runs examples/train and the same model in PyTorch, on one NVIDIA GPU.

    cargo build --release --example train
    python3 benches/train/pytorch.py target/release/examples/train [--models tiny larger gpt2]

PyTorch starts from the weights and batches that the example records, and runs as people run it: with
autocast, fused AdamW and its own choice of attention. The script fails if the example misses one of these:

- In bf16, the first 20 losses are no further from PyTorch's in f32 than twice its own in bf16 are.
- In f32, those of a byte model are within 1e-3 of PyTorch's in f64, also on two NCCL ranks.
- `transformers` opens its checkpoint, and finds the loss that the example does.
- A step is faster than in each of PyTorch's modes, and GPT-2 takes no more memory.
"""

import argparse
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

COMPARED_STEPS = 20
ROUNDS = 7


class Size(NamedTuple):
    flags: dict[str, int]
    vocabulary: int
    round_steps: int
    modes: tuple[str, ...]


MODELS = {
    "tiny": Size(dict(layers=2, width=64, heads=2, context=32, batch=8), 256, 50, ("eager", "graph")),
    "larger": Size(dict(layers=6, width=384, heads=6, context=256, batch=64), 256, 20, ("eager", "graph")),
    "gpt2": Size(dict(layers=12, width=768, heads=12, context=1024, batch=16), 50257, 8, ("eager", "compile")),
}


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, context, width = x.shape
        parts = self.qkv(self.attention_norm(x)).split(width, dim=2)
        q, k, v = (part.view(batch, context, self.heads, -1).transpose(1, 2) for part in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(y.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class Gpt(nn.Module):
    """Its parameters come in the order of the example's record."""

    def __init__(self, layers: int, width: int, heads: int, context: int, vocabulary: int = 256) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.places = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.final_norm = nn.LayerNorm(width)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(self.table(windows[:, :-1]) + self.places.weight)
        logits = F.linear(self.final_norm(x), self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def run_example(
    arguments: argparse.Namespace, flags: dict[str, object], steps: int, ranks: int, folder: Path
) -> tuple[np.ndarray, np.ndarray]:
    """The loss of each step, and the time at which the host had it. Its lines go to `folder / "said"`."""
    command = [arguments.example, arguments.text, f"--steps={steps}", "--sample=0", f"--record={folder}"]
    command += [f"--{name}={value}" for name, value in flags.items()]

    def settings(rank: int) -> dict[str, str]:
        # NCCL takes ranks with different host ids for separate hosts, so they may share a GPU.
        nccl = dict(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
        ours = dict(GPULANE_DEVICE="cuda", GPULANE_RANK=str(rank), GPULANE_SIZE=str(ranks), GPULANE_TIMEOUT="60")
        return os.environ | nccl | ours

    folder.mkdir(parents=True)
    with open(folder / "said", "w") as said:
        processes = [subprocess.Popen(command, env=settings(rank), stdout=said) for rank in range(ranks)]
    if any([process.wait() for process in processes]):
        sys.exit(f"the example failed: {' '.join(map(str, command))}")
    _, losses, seconds = np.loadtxt(folder / "steps.csv", delimiter=",", skiprows=1, ndmin=2).T
    return losses, seconds


def recorded(size: Size, folder: Path, vocabulary: int) -> tuple[Gpt, Tensor]:
    """The example's first weights, with zeros for any further tokens, and its batches."""
    layers, width, heads, context, batch = size.flags.values()
    with torch.device("cuda"):
        model = Gpt(layers, width, heads, context, vocabulary)
    model.table.weight.data.zero_()
    places = [parameter.data.T if "blocks" in name and parameter.dim() == 2 else parameter.data
              for name, parameter in model.named_parameters()]
    places[0] = places[0][: size.vocabulary]
    weights = torch.from_numpy(np.fromfile(folder / "weights.f32", np.float32))
    for place, values in zip(places, weights.split([place.numel() for place in places])):
        place.copy_(values.view(place.shape))
    name, kind = ("batches.u8", np.uint8) if size.vocabulary == 256 else ("batches.u32", np.int32)
    return model, torch.from_numpy(np.fromfile(folder / name, kind)).view(-1, batch, context + 1).cuda().long()


def stepper(model: Gpt, mode: str, half: bool) -> tuple[Callable[[Tensor], Tensor], torch.optim.AdamW]:
    decays = [dict(params=[it for it in model.parameters() if it.dim() == dim], weight_decay=decay)
              for dim, decay in ((1, 0.0), (2, 0.01))]
    rate = 0.2 / model.table.embedding_dim
    optimizer = torch.optim.AdamW(decays, rate, betas=(0.9, 0.99), fused=True, capturable=mode == "graph")
    forward = torch.compile(model) if mode == "compile" else model

    def step(windows: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=half, cache_enabled=mode != "graph"):
            loss = forward(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, optimizer


def pytorch_losses(size: Size, folder: Path, precision: torch.dtype) -> np.ndarray:
    model, batches = recorded(size, folder, size.vocabulary)
    half = precision == torch.bfloat16
    step, optimizer = stepper(model if half else model.to(precision), "eager", half)
    peak, warmup, losses = optimizer.defaults["lr"], len(batches) // 20, []
    for at, windows in enumerate(batches[:COMPARED_STEPS], 1):
        cosine = math.cos(math.pi * (at - warmup) / (len(batches) - warmup))
        for group in optimizer.param_groups:
            group["lr"] = peak * (at / warmup if at <= warmup else 0.1 + 0.9 * (1 + cosine) / 2)
        losses.append(step(windows).item())
    return np.array(losses)


def time_pytorch(step: Callable[[Tensor], object], batches: Tensor, round_steps: int) -> float:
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


def pytorch_speed(size: Size, folder: Path, mode: str) -> tuple[float, float]:
    """The seconds for a step, and the MiB reserved. The vocabulary is padded, as the example's is."""
    model, batches = recorded(size, folder, math.ceil(size.vocabulary / 128) * 128)
    step, _ = stepper(model, mode, half=True)
    for windows in batches[:3]:
        step(windows)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    graph, slot = torch.cuda.CUDAGraph(), batches[0].clone()
    if mode == "graph":
        with torch.cuda.graph(graph):
            step(slot)
    timed = (lambda windows: (slot.copy_(windows), graph.replay())) if mode == "graph" else step
    return time_pytorch(timed, batches[COMPARED_STEPS:], size.round_steps), torch.cuda.max_memory_reserved() / 2**20


def checkpoint_error(arguments: argparse.Namespace, size: Size, folder: Path) -> float:
    """How far the loss of `transformers` is from the example's in f32, with the weights that it saved."""
    from transformers import AutoModelForCausalLM

    saved = next((folder / "saved").glob("step-*"))
    (ours,), _ = run_example(arguments, {"from": saved, "batch": 1, "precision": "f32"}, 1, 1, folder / "again")
    _, (window,) = recorded(size._replace(flags=size.flags | dict(batch=1)), folder / "again", size.vocabulary)
    logits = AutoModelForCausalLM.from_pretrained(saved).cuda()(window[:, :-1]).logits
    return abs(F.cross_entropy(logits[0], window[0, 1:]).item() - ours)


def compare(arguments: argparse.Namespace, name: str, folder: Path) -> bool:
    """Prints one model's figures, and returns whether they meet the targets."""
    size, met = MODELS[name], []
    print(f"\n{name}: " + " ".join(f"--{flag} {value}" for flag, value in size.flags.items()))
    if size.vocabulary != 256:
        # The text's pairs of bytes, scattered over the vocabulary: about as uneven as real tokens.
        text = Path(arguments.text).read_bytes()
        tokens = np.frombuffer(text, np.uint16, len(text) // 2).astype(np.int64) * 7919 % size.vocabulary
        header = np.array([20240520, 1, len(tokens)] + [0] * 253, np.int32)
        (folder / "tokens").write_bytes(header.tobytes() + tokens.astype(np.uint16).tobytes())
        arguments = argparse.Namespace(example=arguments.example, text=folder / "tokens")

    steps, record = COMPARED_STEPS + ROUNDS * size.round_steps, folder / "one"
    losses, seconds = run_example(arguments, size.flags | dict(save=folder / "saved"), steps, 1, record)
    ours = np.median(np.diff(seconds[COMPARED_STEPS - 1 :: size.round_steps])) / size.round_steps
    memory = float(re.findall(r"(\d+) MiB reserved", (record / "said").read_text())[0])
    print(f"  gpulane          {ours * 1e3:8.3f} ms a step, {memory:6.0f} MiB")
    for mode in size.modes:
        theirs, reserved = pytorch_speed(size, record, mode)
        print(f"  PyTorch, {mode:7} {theirs * 1e3:8.3f} ms a step, {reserved:6.0f} MiB; gpulane's speed is {theirs / ours:.2f}x")
        met.append(ours < theirs and (name != "gpt2" or memory <= reserved))

    exact, half = (pytorch_losses(size, record, precision) for precision in (torch.float32, torch.bfloat16))
    pairs = (losses, exact), (losses, half), (half, exact)
    from_exact, from_half, their_own = (np.abs(a[:COMPARED_STEPS] - b).max() for a, b in pairs)
    print(f"  PyTorch's loss goes from {exact[0]:.4f} to {exact[-1]:.4f} in {COMPARED_STEPS} steps; largest differences:")
    print(f"    its bf16 from its f32 {their_own:.1e}; our bf16 from its f32 {from_exact:.1e}, from its bf16 {from_half:.1e}")
    met.append(from_exact <= 2 * their_own)
    if size.vocabulary == 256:
        # Early steps can magnify rounding a thousandfold, so f32 is no yardstick for itself.
        double = pytorch_losses(size, record, torch.float64)
        print(f"    its f32 from its f64 {np.abs(exact - double).max():.1e}")
        for ranks in 1, 2:
            flags = size.flags | dict(precision="f32")
            losses, seconds = run_example(arguments, flags, steps, ranks, folder / f"f32-{ranks}")
            error, took = np.abs(losses[:COMPARED_STEPS] - double).max(), np.median(np.diff(seconds))
            print(f"    our f32 on {ranks} rank(s) from its f64 {error:.1e}, at {took * 1e3:.2f} ms a step")
            met.append(error <= 1e-3)
    error = checkpoint_error(arguments, size, folder)
    print(f"    transformers with our checkpoint {error:.1e}")
    return all(met) and error <= 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("example", help="the built example")
    parser.add_argument("text", nargs="?", default=__file__, help="the text to train on (default: this script)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no NVIDIA GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    missed = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            if not compare(arguments, name, Path(folder)):
                missed.append(name)
    if missed:
        sys.exit(f"\nmissed a target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
