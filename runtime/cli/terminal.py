"""What all commands share: flag spelling, a quiet terminal, and errors without tracebacks."""

import argparse
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from runtime.system.errors import HalfbyteError, Refusal
from runtime.system.heap import tune_allocators
from runtime.system.privacy import printable


class Parser(argparse.ArgumentParser):
    def __init__(self, module: str, description: str) -> None:
        super().__init__(prog=f"python -m {module}", description=description, allow_abbrev=False)
        self.add_argument("-v", "--verbose", action="store_true", help="show the logs of libraries, and tracebacks")

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}. See --help.")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Every long flag takes `_` or `-`."""
        spellings = {flag.replace("_", "-"): flag for flag in self._option_string_actions if flag.startswith("--")}

        def respell(word: str) -> str:
            flag, equals, value = word.partition("=")
            return spellings.get(flag.replace("_", "-"), flag) + equals + value

        return self.parse_args([respell(word) for word in (sys.argv[1:] if argv is None else argv)])


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    if int(text) > sys.maxsize:
        raise argparse.ArgumentTypeError(f"{text} is too large")
    return int(text)


def show(text: str, end: str = "\n") -> None:
    """Print a result that holds others' text. A file or a pipe gets it exactly, and a terminal no code to obey."""
    print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)


def quiet() -> None:
    """Libraries read these settings when they are imported, which is after this."""
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TQDM_DISABLE="1", COMPRESSED_TENSORS_LOG_DISABLED="true")
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")


def run(parser: Parser, command: Callable[[argparse.Namespace], Any], argv: Sequence[str] | None) -> int:
    """Parse, run, and return the exit status."""
    verbose = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows, for one, lacks most characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parser.parse(argv)
        verbose = args.verbose
        if verbose:
            logging.basicConfig(level=logging.INFO)
        else:
            quiet()
        tune_allocators()
        from rich.console import Console

        from runtime.system.progress import journal

        with journal(Console(stderr=True)):
            command(args)
    except (HalfbyteError, OSError) as error:
        if verbose:
            logging.exception("The command failed.")
        print(printable("\n".join([f"error: {error}", *getattr(error, "__notes__", ())])), file=sys.stderr)
        return error.status if isinstance(error, HalfbyteError) else Refusal.status
    except KeyboardInterrupt as interrupt:
        print("Interrupted.", *getattr(interrupt, "__notes__", ()), sep="\n", file=sys.stderr)
        return 130
    return 0
