"""Score a checkpoint or a bundle: perplexity, and KL and top-1 agreement against a reference."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runtime import source
from runtime.cli import terminal
from runtime.defaults import TASK_BATCH
from runtime.engines import execution
from runtime.system.errors import Refusal
from runtime.system.files import write_json
from runtime.system.marks import collective


def parser() -> terminal.Parser:
    parser = terminal.Parser("eval.llama", __doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", nargs="?", help="a hub id, a checkpoint folder, or a bundle")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text to score (default: the built-in check text)")
    add("--max_seq_len", type=terminal.positive, metavar="N", help="window length (default: the model's context)")
    add(
        "--limit",
        type=terminal.positive,
        metavar="N",
        help="score only the first N windows, or N documents of each task",
    )
    add("--reference", metavar="SOURCE", help="also give KL and top-1 agreement against this model")
    add("--tasks", nargs="+", metavar="TASK", help="run these lm-eval tasks instead of scoring a text")
    add("--num_fewshot", type=int, metavar="N", help="examples before each question (default: the task's own)")
    add(
        "--batch_size", type=terminal.positive, default=TASK_BATCH, metavar="N", help="for tasks (default: %(default)s)"
    )
    add("--include_path", type=Path, metavar="PATH", help="a folder of your own lm-eval task files")
    add("--output_path", type=Path, metavar="FILE", help="also write the results to this new JSON file")
    add("--json", action="store_true", help="print one JSON object as the last line")
    add("-qmode", "--quantization_mode", help=argparse.SUPPRESS)
    execution.add_flags(parser, execution.EXACT)
    source.add_flags(parser)
    return parser


def export_command(args: argparse.Namespace) -> str:
    flags = {"--model": args.source, "-qmode": args.quantization_mode, "--text": args.text}
    flags |= {"--max_seq_len": args.max_seq_len, "--limit": args.limit, "--tasks": ",".join(args.tasks or ())}
    flags |= {"-c": args.checkpoint, "-p": args.params, "-t": args.tokenizer_path, "--revision": args.revision}
    words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    return f"python -m export.llama {shlex.join(words)} --eval-only"


@collective
def command(args: argparse.Namespace) -> None:
    if args.quantization_mode:
        raise Refusal(
            f"eval.llama scores a model as it is. To quantize it and score that, run:\n{export_command(args)}"
        )
    model = source.from_flags(args, args.source)
    if args.tasks and (args.text or args.reference):
        raise Refusal("--tasks scores a model by itself. Run --text or --reference as a second command.")
    if args.output_path and (args.output_path.exists() or not args.output_path.absolute().parent.is_dir()):
        raise Refusal(f"--output_path {args.output_path} must be a new file in a folder that exists.")
    from runtime.engines.runnable import running
    from runtime.system import ranks

    with running(execution.from_flags(args)):
        figures, table = (on_tasks if args.tasks else on_text)(model, args)
        if args.output_path and ranks.is_first():
            write_json(args.output_path, figures)
        print(json.dumps(figures) if args.json else table)


@collective
def on_text(model: source.Source, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from eval.evaluate import evaluate

    result = evaluate(model, args.text, args.max_seq_len, args.limit, args.reference, execution.from_flags(args))
    figures = {name: value for name, value in asdict(result).items() if value is not None}
    return figures, "\n".join(
        f"{name:<22}{round(value, 4)}" for name, value in figures.items() if name != "kl_by_position"
    )


def on_tasks(model: source.Source, args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    from lm_eval.utils import make_table

    from eval.evaluate import evaluate_tasks
    from eval.harness import metrics
    from eval.tasks import TaskRun

    tasks = TaskRun(args.tasks, args.include_path, args.limit, args.num_fewshot, args.batch_size)
    tasks.load()  # so that a task which cannot load is refused before the model is read
    results = evaluate_tasks(model, tasks, args.max_seq_len, execution.from_flags(args))
    return metrics(results), make_table(results)


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
