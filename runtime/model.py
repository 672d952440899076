"""A model as it is held in memory."""

import copy
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import nn

from runtime.decoder import Decoder
from runtime.layers import quantized_weights
from runtime.source import Source
from runtime.tokenizer import Tokenizer

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tokenizer: Tokenizer
    origin: Source | None  # the checkpoint that this is, or was made from, if known
    history: dict[str, Any] = field(default_factory=dict)  # how its weights were solved, for the record

    @property
    def is_quantized(self) -> bool:
        return bool(quantized_weights(self.decoder))


def fork(module: M) -> M:
    """A copy with its own modules and the same tensors. Change it by replacing tensors, not writing to them."""
    shared = [*module.parameters(), *module.buffers(), *quantized_weights(module).values()]
    return copy.deepcopy(module, {id(item): item for item in shared})
