"""Runs a native library in a child process.

Such libraries print straight to the C streams, and can crash. In a child, none of that reaches the caller.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from runtime.system.errors import HalfbyteError

log = logging.getLogger(__name__)


class Child:
    """Calls functions by name, as in "package.module:function", so that only the child imports them."""

    def __init__(self, name: str, library_folder: Path | None = None) -> None:
        self.name = name
        libraries = [str(library_folder or ""), os.environ.get("LD_LIBRARY_PATH")]
        modules = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        paths = {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": modules}
        self.folder = tempfile.TemporaryDirectory(prefix="halfbyte-")  # also catches files that a library drops
        self.log = Path(self.folder.name) / "log"
        with self.log.open("wb") as output:
            self.child = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=self.folder.name,
                env=os.environ | {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()},
            )
        self.requests, self.replies = cast(IO[bytes], self.child.stdin), cast(IO[bytes], self.child.stdout)

    def start(self, function: str, *args: Any) -> None:
        """Begin a call, and go on while the child works."""
        with suppress(BrokenPipeError):  # `result` reports the death
            pickle.dump((function, args), self.requests, protocol=5)
            self.requests.flush()

    def result(self) -> Any:
        try:
            value = pickle.load(self.replies)
        except EOFError, pickle.UnpicklingError:
            status = self.child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise HalfbyteError(f"The {self.name} library stopped ({cause}). {self.complaint()}") from None
        if isinstance(value, OSError):
            raise value
        if isinstance(value, HalfbyteError):
            raise type(value)(f"{value} {self.complaint()}")
        return value

    def call(self, function: str, *args: Any) -> Any:
        self.start(function, *args)
        return self.result()

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def complaint(self) -> str:
        """The first error that the library logged, which is the cause of those that follow."""
        errors = (line.strip() for line in self.output().splitlines() if "[ERROR]" in line)
        first = next(errors, None)
        return f"{self.name} says: {first}" if first else "Run with -v for its log."

    def close(self) -> None:
        if self.replies.closed:
            return
        self.child.kill()
        with suppress(BrokenPipeError), self.child:
            log.info("%s log:\n%s", self.name, self.output())
        self.folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve() -> None:
    import ctypes
    from pkgutil import resolve_name

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print goes to the log
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args = pickle.load(sys.stdin.buffer)
        try:
            value = resolve_name(function)(*args)
        except (HalfbyteError, OSError) as error:
            value = error
        except Exception as error:
            traceback.print_exc()
            value = HalfbyteError(f"{function} failed: {error}.")
        ctypes.CDLL(None).fflush(None)
        pickle.dump(value, replies, protocol=5)
        replies.flush()
        del args, value


if __name__ == "__main__":
    serve()
