"""Score checkpoints or bundles: perplexity, KL and top-1 agreement against a reference, and lm-eval tasks."""

import argparse
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from eval.tasks import TASK_HELP, TaskRun
from runtime import source
from runtime.cli import terminal
from runtime.cli.tables import print_rows
from runtime.defaults import TASK_BATCH
from runtime.engines import execution
from runtime.system.errors import Refusal
from runtime.system.files import write_json
from runtime.system.marks import collective


def parser() -> terminal.Parser:
    parser = terminal.Parser("eval.llama", __doc__)
    add = parser.add_argument
    add("sources", metavar="SOURCE", nargs="*", help="a hub id, a checkpoint folder, or a bundle; several are compared")
    add("--text", nargs="+", action="extend", default=[], metavar="FILE", help="default: the built-in check text")
    add("--max_seq_len", type=terminal.positive, metavar="N", help="window length (default: the model's context)")
    add(
        "--limit",
        type=terminal.positive,
        metavar="N",
        help="score only the first N windows, or N documents of each task",
    )
    add("--reference", metavar="SOURCE", help="also give KL and top-1 agreement against this model")
    add("--tasks", nargs="+", metavar="TASK", help="run these lm-eval tasks; a text is then scored only if it is named")
    add("--num_fewshot", type=int, metavar="N", help="examples before each question (default: the task's own)")
    add(
        "--batch_size", type=terminal.positive, default=TASK_BATCH, metavar="N", help="for tasks (default: %(default)s)"
    )
    add("--include_path", type=Path, metavar="PATH", help="a folder of your own lm-eval task files")
    add("--apply_chat_template", action="store_true", help=TASK_HELP["apply_chat_template"])
    add("--system_instruction", metavar="TEXT", help=TASK_HELP["system_instruction"])
    add("--log_samples", action="store_true", help="write each task's prompts and answers beside --output_path")
    add("--output_path", type=Path, metavar="FILE", help="also write the results to this new JSON file")
    add("--json", action="store_true", help="print one JSON object as the last line")
    add("-qmode", "--quantization_mode", help=argparse.SUPPRESS)
    execution.add_flags(parser, execution.EXACT)
    source.add_flags(parser)
    return parser


def export_command(args: argparse.Namespace) -> str:
    flags = {"--model": next(iter(args.sources), None), "-qmode": args.quantization_mode}
    flags |= {"--text": next(iter(args.text), None)}
    flags |= {"--max_seq_len": args.max_seq_len, "--limit": args.limit, "--tasks": ",".join(args.tasks or ())}
    flags |= {"-c": args.checkpoint, "-p": args.params, "-t": args.tokenizer_path, "--revision": args.revision}
    words = [str(word) for flag, value in flags.items() if value for word in (flag, value)]
    return f"python -m export.llama {shlex.join(words)} --eval-only"


@collective
def command(args: argparse.Namespace) -> None:
    if len(args.text) > 1 and not (args.sources or args.checkpoint):  # as in --text FILE SOURCE
        args.sources = [args.text.pop()]
    if args.quantization_mode:
        raise Refusal(
            f"eval.llama scores a model as it is. To quantize it and score that, run:\n{export_command(args)}"
        )
    models = [source.from_flags(args, name) for name in args.sources or [None]]
    texts = [Path(text) for text in args.text]
    options = args.include_path, args.limit, args.num_fewshot, args.batch_size
    tasks = TaskRun(args.tasks or (), *options, args.apply_chat_template, args.system_instruction)
    if not args.tasks and (args.apply_chat_template or args.system_instruction or args.log_samples):
        raise Refusal("--apply_chat_template, --system_instruction and --log_samples are for tasks. Give --tasks.")
    if args.log_samples and not args.output_path:
        raise Refusal("--log_samples writes its files beside --output_path. Give that too.")
    samples = args.output_path.with_name(f"{args.output_path.stem}-samples") if args.log_samples else None
    if args.output_path and (args.output_path.exists() or not args.output_path.absolute().parent.is_dir()):
        raise Refusal(f"--output_path {args.output_path} must be a new file in a folder that exists.")
    if samples and samples.exists():
        raise Refusal(f"--log_samples would write {samples}, which exists. Give another --output_path.")
    from eval import comparison
    from runtime.engines.runnable import running
    from runtime.system import ranks

    with running(how := execution.from_flags(args)):
        columns = comparison.compare(models, args.reference, texts, tasks, args.max_seq_len, args.limit, how)
        is_table = len(models) > 1 or len(texts) > 1 or bool(tasks.names and (texts or args.reference))
        figures = comparison.as_json(columns) if is_table else columns[0].only_figures()
        if args.output_path and ranks.is_first():
            write_json(args.output_path, figures)
            if samples:
                comparison.write_samples(columns, samples)
        if args.json:
            print(json.dumps(figures))
        elif is_table:
            print_rows(comparison.rows(columns))
        else:
            print(columns[0].only_table())


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
