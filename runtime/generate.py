"""Stream text from a checkpoint or a bundle."""

import argparse
import sys
import time
from collections.abc import Sequence

from runtime import cli, source


def parser() -> cli.Parser:
    parser = cli.Parser("runtime.generate", __doc__)
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a hub id, a checkpoint folder, or a bundle")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--chat", action="store_true", help="put the prompt in the model's chat template")
    parser.add_argument("--max_new_tokens", type=cli.positive, default=128, metavar="N", help="default: %(default)s")
    parser.add_argument("--max_seq_len", type=cli.positive, metavar="N", help="context length of a float model")
    source.add_flags(parser)
    return parser


def command(args: argparse.Namespace) -> None:
    from runtime.engine import EagerEngine
    from runtime.generation import generate, stream
    from runtime.session import Runnable

    model = Runnable(source.from_flags(args, args.source), args.max_seq_len)
    tokenizer = model.tokenizer
    with model.start() as engine:
        if args.chat:
            prompt = tokenizer.encode_chat([{"role": "user", "content": args.prompt}])
        else:
            prompt = tokenizer.prefix + tokenizer.encode(args.prompt)
        began = time.perf_counter()
        for text in stream(tokenizer, prompt, generate(engine, tokenizer, prompt, args.max_new_tokens)):
            print(text, end="", flush=True)
        print(flush=True)
        where = (
            "in eager mode" if isinstance(engine, EagerEngine) else "on the emulator, which is far slower than a phone"
        )
        full = " The context is full." if engine.position == engine.context else ""
        print(f"{engine.position} tokens read in {time.perf_counter() - began:.1f} s {where}.{full}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(parser(), command, argv)


if __name__ == "__main__":
    sys.exit(main())
