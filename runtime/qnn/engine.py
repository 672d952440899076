"""The engine for a QNN `.pte`, on the HTP emulator."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from runtime.engine import Engine
from runtime.qnn.process import QnnProcess


class QnnEngine(Engine):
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
            pieces.append(torch.from_numpy(self.process.call("runtime.qnn.emulator:step", self.path, piece, start)))
            done += len(piece)
        return (torch.cat(pieces).float() - self.zero) * self.scale

    def close(self) -> None:
        self.process.close()
