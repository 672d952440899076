"""Talks to one phone through adb."""

import logging
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runtime.system.errors import HalfbyteError, Refusal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adb:
    """The methods other than `run` only build command lines, so that a dry run can print them."""

    serial: str | None = None

    @property
    def program(self) -> list[str]:
        return ["adb", *(["-s", self.serial] if self.serial else [])]

    def shell(self, *commands: Sequence[str]) -> list[str]:
        """adb hands its arguments to the phone's shell unquoted, so every word is quoted here."""
        return [*self.program, "shell", " && ".join(map(shlex.join, commands))]

    def getprop(self, name: str) -> list[str]:
        return self.shell(["getprop", name])

    def push(self, files: Sequence[Path], folder: str) -> list[str]:
        return [*self.program, "push", *(str(file.absolute()) for file in files), f"{folder}/"]

    def run(self, command: Sequence[str]) -> str:
        if not shutil.which("adb"):
            raise Refusal("adb is not on PATH. Install Android's platform tools, or add --dry-run.")
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        log.info("%s\n%s%s", shlex.join(command), done.stdout, done.stderr)
        if done.returncode == 0:
            return done.stdout.strip()
        lines = (done.stdout + "\n" + done.stderr).strip().splitlines() or [f"exit status {done.returncode}"]
        # The first error is the cause of those that follow.
        cause = next((line for line in lines if re.match(r"\[ERROR\]|(adb: )?error: ", line)), lines[-1])
        cause = cause.removeprefix("adb: ").removeprefix("error: ").strip()
        if re.search(r"\b(devices?|emulators?)\b.*\b(found|unauthorized|offline)|more than one device", cause):
            raise Refusal(f"adb says: {cause}\nConnect a phone and allow USB debugging; choose one with --serial.")
        raise HalfbyteError(f"The phone failed: {cause}\nRun with -v for the whole log.")
