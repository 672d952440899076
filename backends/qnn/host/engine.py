"""The engine for a QNN `.pte`, on the HTP emulator."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from backends.qnn.host.process import QnnProcess
from runtime.engines.engine import EMULATOR, Engine, ProgramEngine
from runtime.engines.pytorch.eager import EagerEngine
from runtime.quantized.taps import Tap
from runtime.records.verification import Twin


def codes(entries: Tensor, tap: Tap) -> np.ndarray:
    """What the HTP stores for values that this tap has rounded."""
    assert tap.encoding
    return (tap.encoding.steps(entries.float()) + tap.encoding.zero).cpu().numpy().astype(f"uint{tap.encoding.bits}")


class QnnEngine(ProgramEngine):
    label = EMULATOR
    probes: list[np.ndarray]  # what the last run gave beyond its contract, in a file built to be looked into

    def __init__(self, path: Path) -> None:
        self.path, self.process = path.resolve(), QnnProcess()
        try:
            self.chunk, self.context, self.scale, self.zero = self.process.call(
                "backends.qnn.host.emulator:describe", self.path
            )
        except BaseException:
            self.close()
            raise

    def run(self, tokens: Sequence[int]) -> Tensor:
        pieces, done = [], 0
        while done < len(tokens):
            start = self.position + done
            # The prefill graph has room for a past of C - N only; beyond that, tokens go one by one.
            count = self.chunk if start <= self.context - self.chunk else 1
            piece = list(tokens[done : done + count])
            pieces.append(self.process.call("backends.qnn.host.emulator:step", self.path, piece, start))
            done += len(piece)
        logits, *self.probes = (np.concatenate(parts, 1) for parts in zip(*pieces, strict=True))
        return (torch.from_numpy(logits[0]).float() - self.zero) * self.scale

    def fill(self, end: int, source: Engine) -> None:
        kept = self.process.call("backends.qnn.host.emulator:open_cache", self.path)
        start = self.position if kept else 0
        assert isinstance(source, EagerEngine)
        for layer, (attention, cache) in enumerate(source.kv_caches()):
            keys = codes(cache.keys[:, :, start:end].mT, attention.key)
            values = codes(cache.values[:, :, start:end], attention.value)
            self.process.call("backends.qnn.host.emulator:write_cache", self.path, layer, start, keys, values)
        self.position, self.held = end, source.held[:end]

    @contextmanager
    def disturbed(self, layers: Sequence[int], slots: range) -> Iterator[None]:
        """An in-place cache can be reached only after a `fill`."""
        self.process.call("backends.qnn.host.emulator:flip_cache", self.path, layers, slots)
        yield
        self.process.call("backends.qnn.host.emulator:flip_cache", self.path, layers, slots)

    def compare(self, phone_file: Path, soc: str, digests: Collection[str] | None, identical: bool) -> Twin:
        """Open the phone's file, and compare it with this one, which is then unloaded."""
        self.process.call("backends.qnn.host.emulator:load.cache_clear")
        return self.process.call(
            "backends.qnn.host.twin:compare", phone_file.resolve(), self.path, soc, digests, identical
        )

    def close(self) -> None:
        self.process.close()
