"""Keeps each finished step on disk, so that it takes no memory, and so that a stopped export can go on."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from filelock import FileLock, Timeout
from torch.utils.serialization import config

from export.workspace import destination
from runtime.checkpoint.digests import digest, model_digest
from runtime.model.model import Model
from runtime.system import collectives, ranks
from runtime.system.errors import CheckFailed, Refusal
from runtime.system.marks import collective

CHECKSUM = ".xxh3"


@dataclass(frozen=True)
class Work:
    """Steps by name. Each is tensors and plain values, and is written whole or not at all."""

    folder: Path
    shared: bool = True  # every rank takes the same steps, so one counts as done only when all have it

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    @collective
    def has(self, name: str) -> bool:
        here = self.path(name).exists()
        return all(collectives.all_gather(here)) if self.shared else here

    def save(self, name: str, value: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        unchecked = config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with (partial := self.folder / "partial").open("wb") as file, unchecked:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # PyTorch hides a failed write behind its own failure to close
                raise error.__context__ or error from None
        self.path(name).with_suffix(CHECKSUM).write_bytes(file_digest(partial))
        partial.replace(self.path(name))

    def load(self, name: str) -> Any:
        """Its tensors are memory-mapped."""
        return torch.load(self.path(name), map_location="cpu", mmap=True, weights_only=True)

    def drop(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    @collective
    def keep[T](self, name: str, compute: Callable[[], T]) -> T:
        if not self.has(name):
            self.save(name, compute())
        return self.load(name)

    @collective
    def keep_files[T](self, name: str, write: Callable[[Path], T], folder: Path) -> T:
        """A step that also writes files, into the folder that it is given. They then appear in `folder` too."""
        own = self.folder / name

        def checksums() -> dict[str, str]:
            return {path.name: file_digest(path).hex() for path in own.glob("*") if path.is_file()}

        if not self.has(name) or self.load(name)[1] != checksums():
            shutil.rmtree(own, ignore_errors=True)
            own.mkdir(parents=True)
            self.save(name, (write(own), checksums()))
        value, files = self.load(name)
        for file in files:
            try:
                (folder / file).hardlink_to(own / file)
            except OSError:  # FAT and some network disks have no links
                shutil.copyfile(own / file, folder / file)
        return value

    def part(self, name: str, *inputs: object, shared: bool = True) -> Work:
        """Steps that depend on `inputs`. Those that were taken under this name for other inputs are removed."""
        folder = self.folder / f"{name}-{digest(*inputs)}"
        for stale in set(self.folder.glob(f"{name}-*/")) - {folder}:
            shutil.rmtree(stale)
        return Work(folder, self.shared and shared)


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).digest()  # type: ignore[arg-type]


def drop_damaged_steps(folder: Path) -> None:
    """After a power cut, the last files written may be empty or full of holes. Go back to before the first of them.

    Later steps go too, since each may count on those before it.
    """
    written = {}
    for step in folder.rglob("*.pt"):
        checksum = step.with_suffix(CHECKSUM)
        written[step] = checksum.stat().st_mtime_ns if checksum.exists() else 0
    damaged = [
        when
        for step, when in written.items()
        if not when or step.with_suffix(CHECKSUM).read_bytes() != file_digest(step)
    ]
    for step, when in written.items():
        if damaged and when >= min(damaged):
            step.unlink()


def input_digest(model: Model) -> str:
    """Of all that an export takes from a model. A file's name or date would miss a change."""
    tokenizer = model.tokenizer
    words = tokenizer.backend.backend_tokenizer.to_str(), tokenizer.backend.chat_template, tokenizer.stop_ids
    return digest(model_digest(model), model.decoder.config, model.decoder.context, words, tokenizer.prefix)


def code_digest() -> str:
    """Another release may take other steps under the same names."""
    root = Path(__file__).parents[2]
    files = (path for package in ("backends", "eval", "export", "runtime") for path in (root / package).rglob("*.py"))
    return digest(torch.__version__, *(path.read_text(encoding="utf-8") for path in sorted(files)))


@contextmanager
def workshop(output: Path) -> Iterator[Work]:
    """This rank's work for one output folder, locked. It stays only if the run stops with steps done."""
    shop = destination.workshop_path(output)
    work = Work(shop / str(ranks.rank()))
    work.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work.folder / "lock").acquire(blocking=False)
    except Timeout:
        raise Refusal(f"Another export is writing {output}. Wait for it, or give -o another folder.") from None
    with lock:
        finished = False
        try:
            if destination.was_publishing(work.folder):
                destination.finish_publishing(output, work.folder)
            drop_damaged_steps(work.folder)
            yield work
            finished = True
        except CheckFailed:  # the same command would only end the same way
            finished = True
            raise
        finally:
            if finished or not (any(work.folder.rglob("*.pt")) or destination.was_publishing(work.folder)):
                shutil.rmtree(work.folder)
                with suppress(OSError):  # another rank may still have its part
                    shop.rmdir()
