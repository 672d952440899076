"""Stream text from a checkpoint or a bundle."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence

from runtime import source
from runtime.cli import terminal
from runtime.engines import execution
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.tokenizer import template_options


def parser() -> terminal.Parser:
    parser = terminal.Parser("runtime.generate", __doc__)
    add = parser.add_argument
    add("source", metavar="SOURCE", nargs="?", help="a hub id, a checkpoint folder, or a bundle")
    add("--prompt", help="without it, --chat takes each line of stdin as a turn")
    add("--chat", action="store_true", help="put the prompt in the model's chat template")
    add("--system", metavar="TEXT", help="the chat's system message")
    add(template_options.FLAG, metavar="JSON", help=template_options.HELP)
    add(
        "--max_new_tokens",
        type=terminal.positive,
        default=128,
        metavar="N",
        help="in each answer (default: %(default)s)",
    )
    add("--max_seq_len", type=terminal.positive, metavar="N", help="context length of a float model")
    add = parser.add_argument_group("choosing tokens").add_argument
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy; 1 with --top_k or --top_p")
    add("--top_k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top_p", type=float, metavar="P", help="draw from the fewest tokens whose chances add up to P")
    add(
        "--repetition_penalty", type=float, default=1.0, metavar="R", help="above 1, tokens of the text are less likely"
    )
    add("--seed", type=int, default=0, help="the same seed gives the same text (default: %(default)s)")
    add("--num_beams", type=terminal.positive, default=1, metavar="N", help="beam search, printed when it ends")
    add("--no_speculate", action="store_true", help="never check several guessed tokens in one call")
    execution.add_flags(parser)
    source.add_flags(parser)
    return parser


@collective
def turns() -> Iterator[str]:
    from runtime.system import collectives, ranks

    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(errors="surrogateescape") if ranks.is_first() else ""
        if not (line := collectives.broadcast(line)):
            return
        if line.strip():
            yield line.rstrip("\r\n")


@collective
def command(args: argparse.Namespace) -> None:
    named = source.from_flags(args, args.source)
    if args.prompt is None and not args.chat:
        raise Refusal("Give --prompt, or --chat to take turns from stdin.")
    if args.system is not None and not args.chat:
        raise Refusal("--system is a message in the chat template. Add --chat.")
    if (options := template_options.read_options(args.chat_template_kwargs)) and not args.chat:
        raise Refusal(f"{template_options.FLAG} is for the chat template. Add --chat.")
    from runtime.decoding.conversation import Conversation
    from runtime.decoding.loop import Decoding
    from runtime.decoding.sampling import Sampling
    from runtime.engines.runnable import Runnable, running
    from runtime.system.progress import note

    temperature = float(bool(args.top_k or args.top_p)) if args.temperature is None else args.temperature
    sampling = Sampling(temperature, args.top_k, args.top_p, args.seed, args.repetition_penalty)
    decoding = Decoding(sampling, args.num_beams, not args.no_speculate)
    model = Runnable(named, args.max_seq_len, execution.from_flags(args))
    tokenizer = model.tokenizer.with_template_options(options)
    talk = Conversation(tokenizer, model.context, args.chat, args.system)
    talk.prompt("?" if args.prompt is None else args.prompt)  # refuse what cannot work before the weights are read
    with running(model.execution), model.start() as engine:
        for text in turns() if args.prompt is None else [args.prompt]:
            began = time.perf_counter()
            for piece in talk.reply(engine, text, args.max_new_tokens, decoding):
                terminal.show(piece, end="")
            print(flush=True)
            seconds, written = time.perf_counter() - began, len(talk.answer)
            kept = f" ({talk.reused} more were in the cache)" if talk.reused else ""
            note(f"{talk.read} tokens read{kept} and {written} written in {seconds:.1f} s {engine.label}.")
            if talk.dropped:
                note(f"Oldest turns dropped to make room: {talk.dropped}.")
            if talk.is_full:
                note(f"The context is full at {model.context} tokens, so the text stops here.")
            elif written == args.max_new_tokens:
                note("Stopped by --max_new_tokens.")


def main(argv: Sequence[str] | None = None) -> int:
    return terminal.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
