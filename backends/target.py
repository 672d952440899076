"""All that an export asks of a backend, in the order that it asks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from backends.runners import RunnerSettings
from backends.script import Run
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.taps import Encoding
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.records.program import Program
from runtime.records.verification import Twin

Calls = Sequence[tuple[int, int]]  # the first and the end position of each call of a program
Ranges = Mapping[str, tuple[float, float]]  # by tap, the least and the greatest value seen

WRITER_PER_FILE_BYTE = 3  # measured: a .pte is held as its parts, as their serialized forms, and whole


@dataclass(frozen=True)
class LoweringCost:
    """Bytes of memory beyond the exporting process's own, and seconds."""

    compiling_memory: float
    running_memory: float  # of the program, while it is verified
    seconds: float


@dataclass(frozen=True)
class TextReading:
    """What a program's own tokenizer made of some texts, and of the ids that they should have."""

    ids: list[list[int]]
    streamed: list[str]  # those other ids, decoded one at a time
    stops: list[int]  # every token that ends an answer
    template: str | None


# Takes each text with whether it asks for BOS, and then the ids to decode.
TextReader = Callable[[Sequence[tuple[str, bool]], Sequence[list[int]]], TextReading]


@dataclass(frozen=True)
class Trial:
    """A program, opened on this machine to be verified."""

    runs: Sequence[Run]
    # Where another file runs in the place of the phone's, this compares the two once the runs are over. It is told
    # whether they are the same bytes, and raises `CheckFailed` at a difference.
    compare_twin: Callable[[bool], Twin] | None = None
    read_text: TextReader | None = None  # where the program holds its own tokenizer


class StaticActivations(ABC):
    """How a backend stores activations on grids that are fixed before it runs."""

    floors_sums: ClassVar[bool] = False  # its matrix products drop the lowest byte, as runtime/model/sums.py says

    @property
    @abstractmethod
    def cache_widths(self) -> tuple[int, ...]:
        """The bits that the cache may have, narrowest first. A wider one is taken if a narrower costs too much."""

    @abstractmethod
    def encodings(self, decoder: Decoder, ranges: Ranges, cache_bits: int) -> dict[str, Encoding]:
        """One for every tap."""

    @abstractmethod
    def with_room_for(
        self, weight: QuantizedWeight, bias: Tensor | None, inputs: Encoding, outputs: Encoding
    ) -> QuantizedWeight:
        """The weight, changed as little as it must be for its accumulator to hold the bias and reach the output."""


class Target(ABC):
    """A backend, set up for one phone. Each is a frozen dataclass, whose fields key the work done for it."""

    longest_context: ClassVar[int]
    # Its program is a .pte, which ships with a tokenizer for ExecuTorch's library and an index for ours.
    for_executorch: ClassVar[bool] = False
    # Each linear layer rounds its inputs to 8 bits, token by token. With neither this nor `static`, they stay float.
    rounds_per_token: ClassVar[bool] = False
    float16_cache: ClassVar[bool] = False
    ties_head: ClassVar[bool] = False  # its program stores a head that equals the embedding only once

    @property
    @abstractmethod
    def name(self) -> str:
        """What messages call it."""

    # Preflight

    @abstractmethod
    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        """Refuse a model that could not be lowered on these grids, or not on this machine."""

    @abstractmethod
    def build(self, model: Model) -> object:
        """Trace the model and build its graphs, without compiling them."""

    @abstractmethod
    def cost(self, decoder: Decoder, weight_bytes: float, verifies: bool) -> LoweringCost: ...

    def savings(self, decoder: Decoder) -> list[str]:
        """Its own options that would lower that cost."""
        return []

    def runner_settings(self, decoder: Decoder) -> RunnerSettings | None:
        """Those of its stock runner. None if that reads all it needs from the program, as `TextLLMRunner` does."""
        return None

    def has_stock_runner(self, decoder: Decoder) -> bool:
        """If not, only our own runner can drive its program."""
        return True

    # Quantizing

    @abstractmethod
    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        """The grid that a linear layer really runs on. It refuses one that it has nothing like."""

    def embedding_grid(self, bits: int, group_size: int | None) -> Grid:
        return Grid(bits, group_size)

    def layer_table_grid(self, bits: int, group_size: int) -> Grid:
        """That of Gemma 4's per-layer embeddings. `group_size` is one that divides each layer's part."""
        return Grid(bits, group_size)

    def head_grid(self, bits: int, inputs: int) -> Grid:
        """Unless the user chooses, that of the head of a model whose layers have so many bits."""
        return self.weight_grid(8, None)

    @abstractmethod
    def runs(self, grid: Grid, embedding: bool = False) -> bool: ...

    def runs_layer_table(self, grid: Grid) -> bool:
        return grid.symmetric

    def as_stored(self, weight: QuantizedWeight) -> QuantizedWeight:
        """Another tool's linear layer, with the same codes, and its scales in the type that this backend stores."""
        return weight

    @property
    def has_groups(self) -> bool:
        """Whether a 4-bit layer may be promoted to a scale for each group of inputs."""
        return True

    @property
    def static(self) -> StaticActivations | None:
        """None if its activations have no fixed ranges. `Backend.static_ranges` must say the same."""
        return None

    def checks_drafts(self, decoder: Decoder) -> bool:
        """Whether its program can check drafts, and so has a use for the model's draft table."""
        return False

    def remedies(self, decoder: Decoder) -> list[str]:
        """Its own options that would lower this quantized model's KL."""
        return []

    # Lowering and verifying

    @abstractmethod
    def lower(self, model: Model, folder: Path, for_host: bool) -> Program:
        """Write the phone's file and, if asked, the one that this machine needs to run it."""

    def missing_runtime(self) -> str | None:
        """If this machine can write its program and cannot run it: what is missing, and how to install that."""
        return None

    @abstractmethod
    def trial(self, model: Model, folder: Path, program: Program) -> AbstractContextManager[Trial]: ...

    def locate(self, model: Model, tokens: list[int], calls: Calls) -> str | None:
        """Where the compiled program first parts from the eager model, if the backend can tell."""
        return None
