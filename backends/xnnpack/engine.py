"""The engine for an XNNPACK `.pte`, on this machine's CPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.engines.engine import ProgramEngine
from runtime.engines.pte.text_runner import DRAFT, DRAFT_TABLE, FORWARD, FORWARD_FROM, REACH, cache_name, constant
from runtime.model.draft_table import DraftTable
from runtime.system.errors import HalfbyteError, Refusal

DISTURBANCE = -64.0


@cache
def executorch_runtime() -> Any:
    """ExecuTorch's runtime, with the LLM kernels and as many threads as PyTorch has."""
    try:
        from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
        from executorch.runtime import Runtime

        for kernels in ("extension.llm.custom_ops.custom_ops", "kernels.quantized"):
            import_module(f"executorch.{kernels}")
    except ImportError as error:
        raise Refusal(f"Running a .pte takes the executorch package, which did not load: {error}.") from error
    stderr = os.dup(2)
    with open(
        os.devnull, "w"
    ) as sink:  # the pool looks for Arm's files about its cores, and reports each that it misses
        os.dup2(sink.fileno(), 2)
        _unsafe_reset_threadpool(torch.get_num_threads())
        os.dup2(stderr, 2)
    os.close(stderr)
    return Runtime.get()


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise HalfbyteError(f"ExecuTorch's runtime says: {error}") from error


class MethodEngine(ProgramEngine):
    """One method of the file, with its own cache."""

    @reporting_errors()
    def __init__(self, path: Path, name: str) -> None:
        self.program = executorch_runtime().load_program(path)
        self.method = self.program.load_method(name)
        self.context = constant(self.program, "get_max_context_len")
        self.reach = constant(self.program, REACH) if REACH in self.program.method_names else None

    def caches(self, layer: int) -> Iterator[Tensor]:
        """[1, slots, 1, D] each. Only verification asks for them."""
        for index in count():
            try:
                yield self.method._method.get_attribute(cache_name(layer, index))
            except RuntimeError:
                return

    @contextmanager
    def disturbed(self, layers: Sequence[int], slots: range) -> Iterator[None]:
        """Of the positions in `slots`, a ring has only the latest."""
        saved = []
        for ring in (ring for layer in layers for ring in self.caches(layer)):
            size = ring.shape[1]
            held = torch.arange(min(max(slots.start, self.furthest - size), slots.stop), slots.stop) % size
            saved.append((ring, held, ring[:, held]))
            ring[:, held] = (DISTURBANCE * ring[:, held]).nan_to_num()
        yield
        for ring, held, entries in saved:
            ring[:, held] = entries


class XnnpackEngine(MethodEngine):
    label = "through XNNPACK on this CPU"
    draft_cost, longest_draft = 0.3, DRAFT - 1

    def __init__(self, path: Path) -> None:
        super().__init__(path, FORWARD_FROM)
        self.rows: int = self.method.metadata.output_tensor_meta(0).sizes()[1]
        if self.reach == 0:  # a wrong guess could not be taken back
            self.draft_cost = 1.0
        if DRAFT_TABLE in self.program.method_names:
            self.drafts = DraftTable(constant(self.program, DRAFT_TABLE).numpy().copy())

    @reporting_errors()
    def call(self, tokens: Sequence[int], start: int, skipped: int) -> Tensor:
        return self.method.execute([torch.tensor([tokens]), torch.tensor([start]), torch.tensor([skipped])])[0][0]

    def run(self, tokens: Sequence[int]) -> Tensor:
        pieces = [
            self.call(tokens[at : at + self.rows], self.position + at, 0) for at in range(0, len(tokens), self.rows)
        ]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def run_last(self, tokens: Sequence[int]) -> Tensor:
        return self.call(tokens, self.position, len(tokens) - 1)[0]


class StockEngine(MethodEngine):
    """The method that stock runners call. Of each call's logits, it gives only the last row."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, FORWARD)

    def read(self, tokens: Sequence[int]) -> Tensor:
        """In one call, as those runners give a prompt."""
        return self.advance(self.run_last, tokens)

    @reporting_errors()
    def run(self, tokens: Sequence[int]) -> Tensor:
        return self.method.execute([torch.tensor([tokens]), torch.tensor([self.position])])[0][0]
