"""Keeps each finished step on disk, so that it takes no memory, and so that a stopped export can go on."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import xxhash
from filelock import FileLock, Timeout
from torch.utils.serialization import config

from runtime import ranks
from runtime.activations import spikes
from runtime.errors import CheckFailed, Refusal
from runtime.layers import quantized_weights
from runtime.model import Model
from runtime.taps import encodings

T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    """Steps by name. Each is tensors and plain values, and is written whole or not at all."""

    folder: Path
    shared: bool = True  # every rank takes the same steps, so one counts as done only when all have it

    def path(self, name: str) -> Path:
        return self.folder / f"{name}.pt"

    def has(self, name: str) -> bool:
        here = self.path(name).exists()
        return all(ranks.gathered(here)) if self.shared else here

    def save(self, name: str, value: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        unchecked = config.patch({"save.compute_crc32": False})  # type: ignore[attr-defined]
        with (partial := self.folder / "partial").open("wb") as file, unchecked:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # PyTorch hides a failed write behind its own failure to close
                raise error.__context__ or error from None
        partial.replace(self.path(name))

    def load(self, name: str) -> Any:
        """Its tensors are memory-mapped."""
        return torch.load(self.path(name), map_location="cpu", mmap=True, weights_only=True)

    def drop(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    def keep(self, name: str, compute: Callable[[], T]) -> T:
        if not self.has(name):
            self.save(name, compute())
        return self.load(name)

    def part(self, name: str, *inputs: object, shared: bool = True) -> "Work":
        """Steps that depend on `inputs`. Those that were taken under this name for other inputs are removed."""
        folder = self.folder / f"{name}-{digest(*inputs)}"
        for stale in set(self.folder.glob(f"{name}-*/")) - {folder}:
            shutil.rmtree(stale)
        return Work(folder, self.shared and shared)


def digest(*items: object) -> str:
    total = xxhash.xxh3_128()
    for item in items:
        if isinstance(item, torch.Tensor):
            total.update(f"{item.dtype}{item.shape}".encode())
            total.update(item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            total.update(json.dumps(item, default=repr).encode())
    return total.hexdigest()


def model_digest(model: Model) -> str:
    """Of all that the model computes with. A file's name or date would miss a change."""
    decoder, tokenizer = model.decoder, model.tokenizer
    quantized = (part for weight in quantized_weights(decoder).values() for part in vars(weight).values())
    words = tokenizer.backend.backend_tokenizer.to_str(), tokenizer.backend.chat_template, tokenizer.stop_ids
    activations = encodings(decoder), spikes(decoder), decoder.lm_head.dynamic
    shape = decoder.config, decoder.context, tokenizer.prefix
    return digest(shape, words, activations, *decoder.state_dict().values(), *quantized)


def code_digest() -> str:
    """Another release may take other steps under the same names."""
    root = Path(__file__).parents[1]
    files = (path for package in ("backends", "eval", "export", "runtime") for path in (root / package).rglob("*.py"))
    return digest(torch.__version__, *(path.read_text(encoding="utf-8") for path in sorted(files)))


@contextmanager
def workshop(destination: Path) -> Iterator[Work]:
    """This rank's work for one output folder, beside it and locked. It stays only if the run stops with steps done."""
    shop = destination.with_name(f".{destination.name}.halfbyte")
    work = Work(shop / str(ranks.rank()))
    work.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work.folder / "lock").acquire(blocking=False)
    except Timeout:
        raise Refusal(f"Another export is writing {destination}. Wait for it, or give -o another folder.") from None
    with lock:
        finished = False
        try:
            yield work
            finished = True
        except CheckFailed:  # the same command would only end the same way
            finished = True
            raise
        finally:
            if finished or not any(work.folder.rglob("*.pt")):
                shutil.rmtree(work.folder)
                with suppress(OSError):  # another rank may still have its part
                    shop.rmdir()
