"""Reads the flags of ExecuTorch's own exporter, so that its users' commands do what they meant."""

import argparse
from typing import Any

from export.recipe import Recipe
from runtime.cli import positive
from runtime.errors import Refusal


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("flags of ExecuTorch's exporter").add_argument
    add("--qnn", action="store_true", help="accepted; the scheme picks the backend")
    add("-X", "--xnnpack", action="store_true", help="refused; there is no XNNPACK backend")
    add("-kv", "--use_kv_cache", action="store_true", help="accepted; there is always a cache")
    add("--disable_dynamic_shape", action="store_true", help="accepted; QNN graphs are always static")
    add("-d", "--dtype-override", choices=("fp32", "fp16", "bf16"), help="accepted; no float op is left in the graph")
    add("-E", "--embedding-quantize", metavar="BITS,GROUP", help="as --embedding_bits; GROUP must be 0")
    add("--max_context_length", type=positive, metavar="N", help="the context; --max_seq_length is then the chunk")


def translate(args: argparse.Namespace, given: dict[str, Any]) -> Recipe:
    """`given` holds the recipe's own flags."""
    if args.xnnpack:
        raise Refusal("There is no XNNPACK backend. Drop -X to export for Qualcomm's HTP, with -qmode 16a4w or 16a8w.")
    if args.embedding_quantize:
        bits, _, group = args.embedding_quantize.partition(",")
        if not bits.isdecimal() or group.strip().lower() not in ("", "0", "none"):
            raise Refusal("The HTP looks up embedding rows with one scale each. Write -E 8,0 or -E 4,0.")
        given = given | {"embedding_bits": int(bits)}
    if context := args.max_context_length:
        chunk = given.get("max_seq_len", context)
        if chunk > context:
            raise Refusal("--max_seq_length, the prefill chunk, cannot be longer than --max_context_length.")
        # A longer chunk would leave no room for the past. Long prompts are read in several calls instead.
        chunked = 1 < chunk <= context // 2 and given.get("kv_cache") != "inplace"
        given = ({"prefill_len": chunk} if chunked else {}) | given | {"max_seq_len": context}
    recipe = Recipe(**given)
    if args.qnn and recipe.scheme.backend != "qnn":
        raise Refusal(f"-qmode {recipe.quantization_mode} does not run on QNN. With --qnn, use 16a4w or 16a8w.")
    return recipe
