#!/usr/bin/env python3
"""Sets the decode step of examples/serve beside PyTorch's, on one NVIDIA GPU.

    python3 examples/serve/benches/pytorch.py BENCHMARK    # the program that `cargo bench -p serve --no-run` names

The model is GPT-2 small with random weights. PyTorch's step is a CUDA graph in bf16, with a static cache
and its own choice of attention. Its replays follow each other with nothing read back. The example's
time includes planning each batch, uploading it and awaiting its tokens.
The script fails unless the example's greedy tokens in f32 are those of `transformers`.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from transformers import GPT2Config, GPT2LMHeadModel

CONTEXT, STEPS = 256, 24


def decode_graph(model: GPT2LMHeadModel, batch: int) -> Callable[[], None]:
    """A replay of the step."""
    gpt, heads = model.transformer, model.config.n_head
    tokens = torch.zeros(batch, dtype=torch.long, device="cuda")
    position = torch.tensor([CONTEXT - 1], device="cuda")
    caches = [torch.randn(2, batch, heads, CONTEXT, 64, device="cuda", dtype=torch.bfloat16) for _ in gpt.h]
    # A multiple of 64 rows, as the example has, is faster.
    head = F.pad(gpt.wte.weight, (0, 0, 0, -model.config.vocab_size % 64))

    def step() -> None:
        x = gpt.wte(tokens) + gpt.wpe(position)
        for block, cache in zip(gpt.h, caches):
            qkv = block.attn.c_attn(block.ln_1(x)).view(batch, 3, heads, 1, 64).transpose(0, 1)
            cache.index_copy_(3, position, qkv[1:])
            x = x + block.attn.c_proj(F.scaled_dot_product_attention(qkv[0], cache[0], cache[1]).reshape(batch, -1))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        tokens.copy_(F.linear(gpt.ln_f(x), head)[:, : model.config.vocab_size].argmax(1))

    graph = torch.cuda.CUDAGraph()
    step()
    with torch.cuda.graph(graph):
        step()
    # The closure keeps the graph's tensors alive.
    return lambda keep=step: graph.replay()


def microseconds(work: Callable[[], None]) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(STEPS):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS * 1e6

    return statistics.median(once() for _ in range(9))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(initializer_range=0.05)).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        said = subprocess.run([sys.argv[1], folder], check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = re.findall(r"(\w+) batch (\d+): ([\d.]+) us, last text (.*)", said)
    ours = {(kind, int(batch)): (float(took), json.loads(text)) for kind, batch, took, text in rows}

    for batch in 1, 8, 32:
        prompt, drawn = [(at * at + batch - 1) % 1000 for at in range(CONTEXT - STEPS)], ours["f32", batch][1]
        expected = model(torch.tensor([prompt + drawn[:-1]], device="cuda")).logits[0, len(prompt) - 1 :].argmax(1)
        if len(drawn) != STEPS + 1 or drawn != expected.tolist():
            sys.exit(f"at batch {batch} the example drew {drawn}, and transformers {expected.tolist()}")
    print(f"{torch.cuda.get_device_name()}: the greedy tokens are those of transformers")

    model.bfloat16()
    for batch in 1, 8, 32:
        theirs = microseconds(decode_graph(model, batch))
        print(f"batch {batch:2}: PyTorch {theirs:.0f} us")
        for kind in "bf16", "f16":
            took = ours[kind, batch][0]
            print(f"          gpulane {kind:4} {took:.0f} us: {theirs / took:.2f}x the speed")


if __name__ == "__main__":
    main()
