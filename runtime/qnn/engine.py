"""The engine for a QNN `.pte`, on the HTP emulator."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from runtime.engine import EMULATOR, Engine
from runtime.qnn.process import QnnProcess


class QnnEngine(Engine):
    label = EMULATOR
    probes: list[np.ndarray]  # what the last run gave beyond its contract, in a file built to be looked into

    def __init__(self, path: Path) -> None:
        self.path, self.process = path.resolve(), QnnProcess()
        try:
            self.chunk, self.context, self.scale, self.zero = self.process.call(
                "runtime.qnn.emulator:describe", self.path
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
            pieces.append(self.process.call("runtime.qnn.emulator:step", self.path, piece, start))
            done += len(piece)
        logits, *self.probes = (np.concatenate(parts, 1) for parts in zip(*pieces, strict=True))
        return (torch.from_numpy(logits[0]).float() - self.zero) * self.scale

    def close(self) -> None:
        self.process.close()
