#!/usr/bin/env python3
"""Turns a UTF-8 text into GPT-2's tokens, in llm.c's file format. It needs `pip install tokenizers`."""

import argparse
import struct
import sys
from pathlib import Path

from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tokenizer", type=Path, help="the tokenizer.json of a GPT-2 model")
parser.add_argument("text", type=Path)
parser.add_argument("tokens", type=Path, help="the file to make, which must not exist")
arguments = parser.parse_args()
try:
    tokenizer = Tokenizer.from_str(arguments.tokenizer.read_text(encoding="utf-8-sig"))
    ids: list[int] = tokenizer.encode(arguments.text.read_text(encoding="utf-8-sig")).ids
    data = struct.pack(f"<3i1012x{len(ids)}H", 20240520, 1, len(ids), *ids)
    with arguments.tokens.open("xb") as file:
        file.write(data)
except Exception as error:  # `tokenizers` raises no narrower class.
    sys.exit(f"cannot tokenise {arguments.text}: {error}")
print(f"{len(ids)} tokens")
