"""Measure how fast a checkpoint or a bundle loads, reads and writes on this machine, and its memory."""

import argparse
import json
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from runtime import source
from runtime.cli import terminal
from runtime.engines import execution
from runtime.system.errors import Refusal
from runtime.system.marks import collective

PROMPT_TOKENS, NEW_TOKENS = 128, 64

LARGEST_BATCH = 1024


def parser() -> terminal.Parser:
    parser = terminal.Parser("runtime.bench", __doc__)
    add, count = parser.add_argument, dict[str, Any](type=terminal.positive, metavar="N")
    add("source", metavar="SOURCE", nargs="?", help="a hub id, a checkpoint folder, or a bundle")
    prompts = parser.add_mutually_exclusive_group().add_argument
    prompts("--prompt_tokens", **count, help=f"random tokens to read (default: {PROMPT_TOKENS}, or half the context)")
    prompts("--prompt", help="read this text instead")
    add("--chat", action="store_true", help="put --prompt in the model's chat template")
    add("--max_new_tokens", **count, help=f"to write, past any stop token (default: {NEW_TOKENS}, or what fits)")
    add("--speculate", action="store_true", help="check guessed tokens as runtime.generate does; needs --prompt")
    add("--batch_size", **count, default=1, help="sequences at once, for a checkpoint (default: %(default)s)")
    add("--max_seq_len", **count, help="context length of a float model")
    add("--warmup", type=int, default=1, metavar="N", help="runs that are not timed (default: %(default)s)")
    add("--runs", **count, default=3, help="timed runs, whose median is given (default: %(default)s)")
    add("--profile", type=Path, metavar="FILE", help="write a Chrome trace of one more run to this new file")
    add("--json", action="store_true", help="print one JSON object as the last line")
    execution.add_flags(parser)
    source.add_flags(parser)
    return parser


def check_flags(args: argparse.Namespace) -> None:
    if args.warmup < 0:
        raise Refusal("--warmup must be at least 0.")
    if args.compile and not args.warmup:
        raise Refusal("With --warmup 0, --compile would time the compiler. Warm up at least once.")
    if args.max_new_tokens == 1:
        raise Refusal("--max_new_tokens must be at least 2, since the first token takes no decode step.")
    if (args.chat or args.speculate) and args.prompt is None:
        raise Refusal("--chat and --speculate need real text. Give --prompt.")
    if args.batch_size > LARGEST_BATCH:
        raise Refusal(f"--batch_size may be at most {LARGEST_BATCH}.")
    if args.speculate and args.batch_size > 1:
        raise Refusal("Speculation works on one sequence. Drop --speculate or --batch_size.")
    if args.profile and (args.profile.exists() or not args.profile.absolute().parent.is_dir()):
        raise Refusal(f"--profile {args.profile} must be a new file in a folder that exists.")


def measure(named: source.Source, args: argparse.Namespace) -> dict[str, Any]:
    import torch

    from runtime.decoding.conversation import Conversation
    from runtime.decoding.loop import Decoding
    from runtime.decoding.timing import median, peak_memory, time_once
    from runtime.engines.engine import EMULATOR
    from runtime.engines.pytorch.eager import EagerEngine
    from runtime.engines.runnable import Runnable
    from runtime.system import ranks
    from runtime.system.progress import stage, track

    model = Runnable(named, args.max_seq_len, execution.from_flags(args))
    tokenizer, context = model.tokenizer, model.context
    if model.bundle and args.batch_size > 1:
        raise Refusal("A bundle's program runs one sequence. Drop --batch_size, or give a checkpoint.")
    if args.prompt is None:
        length = args.prompt_tokens or min(PROMPT_TOKENS, max(context // 2, 1))
        prompt = random.Random(0).choices(range(tokenizer.backend.vocab_size), k=min(length, context))
    else:
        length = len(prompt := Conversation(tokenizer, context, args.chat).prompt(args.prompt))
    count = args.max_new_tokens or max(2, min(NEW_TOKENS, context - length))
    if length + count - 1 > context:
        raise Refusal(f"{length} tokens read and {count} written do not fit the context of {context}. Ask for fewer.")

    began = time.perf_counter()
    with model.start() as engine:
        loading = time.perf_counter() - began
        if isinstance(engine, EagerEngine):
            engine.copies = args.batch_size
        job = engine, tokenizer, prompt, count, Decoding(speculate=args.speculate)
        with stage("Timing"):
            timing = median([time_once(*job) for _ in track(range(args.warmup + args.runs))][args.warmup :])
        figures = {"where": engine.label, "emulated": engine.label == EMULATOR, "batch_size": args.batch_size}
        figures |= {"prompt_tokens": length, "new_tokens": count, "load_seconds": loading, **asdict(timing)}
        figures |= {name: value * args.batch_size for name, value in asdict(timing).items() if "per_second" in name}
        figures["peak_memory_bytes"] = peak_memory()
        if isinstance(engine, EagerEngine) and engine.device.type == "cuda":
            figures["peak_gpu_memory_bytes"] = torch.cuda.max_memory_allocated()
        if args.profile:
            with stage("Profiling"), torch.profiler.profile(with_stack=True) as profile:
                time_once(*job)
            if ranks.is_first():
                profile.export_chrome_trace(str(args.profile))
    return figures


def table(figures: dict[str, Any]) -> str:
    gpu = figures.get("peak_gpu_memory_bytes")
    return (
        "{prompt_tokens} tokens read and {new_tokens} written, in a batch of {batch_size}, {where}.\n"
        "load          {load_seconds:10.2f} s\n"
        "first token   {first_token_seconds:10.3f} s\n"
        "prefill       {prefill_tokens_per_second:10.1f} tokens/s\n"
        "decode        {decode_tokens_per_second:10.1f} tokens/s, {overhead:.1%} of it outside the model\n"
        "each call     {tokens_per_call:10.2f} tokens\n"
        f"peak memory   {figures['peak_memory_bytes'] / 1e6:10.0f} MB"
    ).format(**figures) + (f", and {gpu / 1e6:.0f} MB on the GPU" if gpu else "")


@collective
def command(args: argparse.Namespace) -> None:
    named = source.from_flags(args, args.source)
    check_flags(args)
    from runtime.engines.runnable import running

    with running(execution.from_flags(args)):
        figures = measure(named, args)
        print(json.dumps(figures) if args.json else table(figures))


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
