"""Score a checkpoint or a bundle: perplexity, and KL and top-1 agreement against a reference."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from runtime import cli
from runtime.errors import Refusal


def parser() -> cli.Parser:
    parser = cli.Parser("eval.llama", __doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", nargs="?", help="a hub id, a checkpoint folder, or a bundle")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to score (default: the built-in check text)")
    add("--max_seq_len", type=cli.positive, metavar="N", help="window length (default: the model's context)")
    add("--limit", type=cli.positive, metavar="N", help="score only the first N windows")
    add("--reference", metavar="SOURCE", help="also give KL and top-1 agreement against this model")
    add("--json", action="store_true", help="print one JSON object as the last line")
    add("-qmode", "--quantization_mode", help=argparse.SUPPRESS)
    return parser


def export_command(args: argparse.Namespace) -> str:
    flags = {"--model": args.source, "-qmode": args.quantization_mode, "--text": args.text}
    flags |= {"--max_seq_len": args.max_seq_len, "--limit": args.limit}
    words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    return f"python -m export.llama {shlex.join(words)} --eval-only"


def command(args: argparse.Namespace) -> None:
    if args.quantization_mode:
        raise Refusal(
            f"eval.llama scores a model as it is. To quantize it and score that, run:\n{export_command(args)}"
        )
    if not args.source:
        raise Refusal("Name the model to score: a hub id, a checkpoint folder, or a bundle.")

    from eval.evaluate import evaluate

    result = evaluate(args.source, args.text, args.max_seq_len, args.limit, args.reference)
    figures = {name: value for name, value in asdict(result).items() if value is not None}
    if args.json:
        print(json.dumps(figures))
    else:
        for name, value in figures.items():
            print(f"{name:<22}{value:.4f}" if isinstance(value, float) else f"{name:<22}{value}")


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
