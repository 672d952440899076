"""The mixer: the part of a residual branch between its norm and the residual stream.

Attention mixes tokens, and an MLP mixes channels. Both have the same shape, and so will any other:

    readers (linear layers that read the normalised stream) -> `mix` -> the writer (the linear layer that adds to it)

The solver, the transforms and tensor parallelism know only this shape. A new kind of layer is one file, with a `Mixer`
and its `MixerConfig`. short_conv.py is the shortest example.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Protocol, Self

from torch import Tensor, nn

from runtime.model.layers import Linear
from runtime.model.positions import PositionInputs
from runtime.model.recurrence import Recurrent
from runtime.quantized.taps import Tap
from runtime.system.errors import Refusal


class State(Protocol):
    """What a mixer remembers of the tokens so far, in eager mode. Its first axis is the batch."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens. If its mixer cannot rewind, this is 0 or all of them."""

    def select(self, rows: Sequence[int]) -> Self:
        """A new state with these rows of the batch, and room for one more token. Beam search uses this."""


class Mixer(nn.Module, ABC):
    label: ClassVar[str]  # what messages call it
    reader_names: tuple[str, ...]
    writer_name: ClassVar[str]
    # A reader whose output c multiplies the writer's input c and nothing else, so that a factor can move between them.
    linear_reader_name: ClassVar[str | None] = None
    delicate_names: ClassVar[tuple[str, ...]] = ()  # small layers on which much depends, and which always get 8 bits
    # Whether its state can go back to an earlier token, and can skip the filler that pads a batch. A cache of keys and
    # values can. A recurrent state cannot, so its text is read again from the start, and no tokens are drafted.
    rewinds: ClassVar[bool] = False

    @property
    def readers(self) -> list[Linear]:
        return [getattr(self, name) for name in self.reader_names]

    @property
    def writer(self) -> Linear:
        return getattr(self, self.writer_name)

    @property
    @abstractmethod
    def mixed_tap(self) -> Tap:
        """The tap on the writer's input."""

    @abstractmethod
    def mix(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        """Everything before the writer, for x [batch, tokens, dim]. With no state, these tokens are the whole text.

        `state` is one that `new_state` made, or a backend's stand-in for it.
        """

    def forward(self, x: Tensor, positions: PositionInputs, state: object = None) -> Tensor:
        return self.writer(self.mix(x, positions, state))

    @abstractmethod
    def settings(self) -> list[object]:
        """What it computes by, beyond its weights. A checkpoint's stored check holds only while these are the same."""

    def new_state(self, capacity: int) -> State | None:
        """An empty state, for up to `capacity` tokens. None if it treats each token by itself."""
        return None

    def state_size(self, tokens: int) -> int:
        """How many numbers its state holds after that many tokens."""
        return sum(math.prod(part.shape) for part in self.modules() if isinstance(part, Recurrent))

    def parallel_units(self, parts: int) -> dict[str, int]:
        """For tensor parallelism: by layer, how many of a reader's outputs, or of the writer's inputs, stay together.

        Unit i of the writer's inputs must depend on unit i of each reader's outputs alone.
        """
        raise Refusal(f"This model's {self.label} cannot be split over ranks. Run this model in one process.")


class MixerConfig(Protocol):
    """The sizes and settings of one layer's mixer, as a frozen dataclass."""

    def build(self, dim: int, norm_eps: float) -> Mixer: ...
