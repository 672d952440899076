"""Reads the flags of ExecuTorch's own exporter, so that its users' commands do what they meant."""

import argparse
import re
from typing import Any

from export.recipe.options import Recipe
from runtime.cli.terminal import positive
from runtime.system.errors import Refusal


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("flags of ExecuTorch's exporter").add_argument
    add("--qnn", action="store_true", help="as --backend qnn")
    add("-X", "--xnnpack", action="store_true", help="as --backend xnnpack")
    for flag in ("--use_sdpa_with_kv_cache", "--xnnpack-extended-ops"):
        add(flag, action="store_true", help="accepted; XNNPACK files always have that")
    add("-kv", "--use_kv_cache", action="store_true", help="accepted; there is always a cache")
    add("--disable_dynamic_shape", action="store_true", help="accepted; QNN graphs are always static")
    add("-d", "--dtype-override", choices=("fp32", "fp16", "bf16"), help="accepted; the scheme sets every type")
    add("-E", "--embedding-quantize", metavar="BITS,GROUP", help="as --embedding_bits and --embedding_group")
    add("--max_context_length", type=positive, metavar="N", help="the context; --max_seq_length is then the chunk")


def translate(args: argparse.Namespace, given: dict[str, Any]) -> Recipe:
    """`given` holds the recipe's own flags."""
    backends = {"qnn"} if args.qnn else set()
    backends |= {"xnnpack"} if args.xnnpack else set()
    if len(backends | {given["backend"]} if "backend" in given else backends) > 1:
        raise Refusal("--qnn, -X and --backend name different backends. Give one of them.")
    if backends:
        given = given | {"backend": backends.pop()}
    if args.embedding_quantize:
        if not (match := re.fullmatch(r"(\d+)(?:,\s*(\d*|none))?", args.embedding_quantize.lower())):
            raise Refusal("Write -E BITS,GROUP, as in -E 8,0 or -E 4,32.")
        group = int(match[2]) if match[2] and match[2].isdecimal() else 0
        given = given | {"embedding_bits": int(match[1]), "embedding_group": group or None}
    if context := args.max_context_length:
        chunk = given.get("max_seq_len", context)
        if chunk > context:
            raise Refusal("--max_seq_length, the prefill chunk, cannot be longer than --max_context_length.")
        # A longer chunk would leave no room for the past. Long prompts are read in several calls instead.
        chunked = 1 < chunk <= context // 2 and Recipe(**given).takes_prefill_len
        given = ({"prefill_len": chunk} if chunked else {}) | given | {"max_seq_len": context}
    return Recipe(**given)
