"""A model as it is held in memory."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import nn

from runtime.model import activations
from runtime.model.config import ModelConfig
from runtime.model.decoder import Decoder
from runtime.model.draft_table import DraftTable
from runtime.model.layers import place, quantized_weights
from runtime.quantized.taps import encodings
from runtime.records.history import History
from runtime.source import Source
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class Model:
    decoder: Decoder
    tokenizer: Tokenizer
    history: History = History()
    # These two are places on this machine, and are never saved.
    source: Source | None = None  # what it was loaded from
    origin_places: tuple[Source, ...] = ()  # where `history.origin` may be
    drafts: DraftTable | None = None  # only guesses come from it, so it can change no result

    @property
    def is_quantized(self) -> bool:
        return bool(quantized_weights(self.decoder))


def fork[M: nn.Module](module: M) -> M:
    """A copy with its own modules and the same tensors. Change it by replacing tensors, not writing to them."""
    shared = [*module.parameters(), *module.buffers(), *quantized_weights(module).values()]
    return copy.deepcopy(module, {id(item): item for item in shared})


def check_context(config: ModelConfig, context: int) -> None:
    if context < 1:
        raise Refusal(f"--max_seq_len must be at least 1, not {context}.")
    if context > config.max_positions:
        raise Refusal(f"This model takes at most {config.max_positions} positions. Lower --max_seq_len to that.")


def for_export(model: Model, context: int) -> Model:
    """A copy for sequences of up to `context` tokens. Static ranges that do not hold for those are dropped."""
    old, decoder = model.decoder, fork(model.decoder)
    if context == old.context:
        return replace(model, decoder=decoder)
    check_context(old.config, context)
    with torch.device("meta"):
        resized = Decoder(old.config, context)
    decoder.context, decoder.positions, decoder.local_positions = context, resized.positions, resized.local_positions
    place(decoder, old.device)
    same_angles = torch.equal(*(old.config.rope.frequencies(length) for length in (context, old.context)))
    if context < old.context and same_angles:
        activations.set_encodings(decoder, encodings(old), activations.floors_sums(old))
    elif encodings(old):
        activations.clear(decoder)
    return replace(model, decoder=decoder)
