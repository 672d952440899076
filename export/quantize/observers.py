"""Observes, in eager mode, the range of every tensor that the backend quantizes.

Reading a whole context takes time quadratic in its length. So only its first `READ_TOKENS` are read. The rest of the
cache is made up from those, and a fixed number of queries attend to it from positions up to the last.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

from runtime.engines.engine import PIECE
from runtime.model.activations import spike_sites
from runtime.model.attention import Attention
from runtime.model.block import Block, BlockState
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.kv_cache import KVCache
from runtime.model.mixer import State
from runtime.quantized.taps import taps
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

READ_TOKENS = 2048
FAR_CALLS, FAR_QUERIES = 16, 64  # calls beyond those tokens, and the queries in each
SPIKE_CHANNELS = 8
SPIKE_MARGIN = 2  # a channel that is not this much larger than the rest would only lose by the side path's step
SPIKE_RATIO = 16  # a side path is worth its ops once it makes the other channels' step this much finer


class Observer:
    """Remembers the least and the greatest value to pass."""

    def __init__(self) -> None:
        self.low, self.high = torch.inf, -torch.inf

    def __call__(self, x: Tensor) -> None:
        low, high = x.aminmax()
        self.low, self.high = min(self.low, low.item()), max(self.high, high.item())


class RepeatedCache:
    """A past of `length` tokens, in which those that were read come again and again. It is made for one call at a time.

    The first token is the attention sink, and is not repeated. RoPE's turns add up, so a key moves to a later position
    by one more turn. The moved keys pass through the cache's tap, whose range then holds at every position.
    """

    def __init__(self, read: KVCache, length: int, attention: Attention, context: int) -> None:
        self.read, self.length, self.attention, self.context = read, length, attention, context

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        rope, offset = self.attention.config.rope, self.attention.key_offset
        positions = torch.arange(self.length, device=keys.device)
        sources = torch.where(positions == 0, 0, 1 + (positions - 1) % (self.read.length - 1))
        past = self.read.keys[:, :, sources]
        turned = rope.moved(past - offset.amounts if offset else past, positions - sources, self.context)
        moved = self.attention.key(offset(turned) if offset else turned)
        return torch.cat([moved.mT, keys], dim=3), torch.cat([self.read.values[:, :, sources], values], dim=2)


def further_on(block: Block, state: dict[str, State], start: int, context: int) -> BlockState:
    """The block's state, as if it had read `start` tokens. Only attention's depends on how many there were."""
    moved: dict[str, object] = dict(state)
    for branch in block.branches:
        if isinstance(attention := branch.mixer, Attention) and branch.name in state:
            read = cast(KVCache, state[branch.name])
            moved[branch.name] = RepeatedCache(read, start, attention, context)
    return moved


def read_to_the_end(decoder: Decoder, tokens: Tensor) -> None:
    """Run tokens [1, N] from the first position. If they do not fill the context, run some again further on."""
    length = tokens.shape[1]
    state = decoder.new_state(length)
    for start in range(0, length, PIECE):
        decoder(tokens[:, start : start + PIECE], start, state)
    calls = min(FAR_CALLS, -(-(decoder.context - length) // FAR_QUERIES))
    for call in range(calls):
        end = length + (decoder.context - length) * (call + 1) // calls
        queries = tokens[:, 1 + call * (length // calls) :][:, :FAR_QUERIES]
        start = end - queries.shape[1]
        repeated = [further_on(*each, start, decoder.context) for each in zip(decoder.blocks, state, strict=True)]
        decoder(queries, start, repeated)


@collective
@torch.no_grad()
def observe(decoder: Decoder, sequences: list[list[int]], openings: Tensor) -> dict[str, tuple[float, float]]:
    """Run long sequences one by one, and a batch of very short ones."""
    found = taps(decoder)
    observers = {name: Observer() for name in found}
    with watching({tap: observers[name] for name, tap in found.items()}):
        decoder(openings.to(decoder.device))
        for sequence in track(own_share(sequences)):
            read_to_the_end(decoder, torch.tensor([sequence], device=decoder.device))
    seen = collectives.all_gather(observers)
    return {name: (min(each[name].low for each in seen), max(each[name].high for each in seen)) for name in found}


@contextmanager
def finding_spikes(decoder: Decoder) -> Iterator[list[list[int]]]:
    """For each MLP, the channels that dwarf the rest, if there are any. One pass of the decoder fills the list."""
    found: list[list[int]] = []

    def note_spikes(x: Tensor) -> None:
        peaks, channels = x.abs().amax((0, 1)).topk(min(SPIKE_CHANNELS + 1, x.shape[-1]))
        large = channels[peaks > SPIKE_MARGIN * peaks[-1]]
        found.append(sorted(large.tolist()) if peaks[0] > SPIKE_RATIO * peaks[-1] else [])

    with watching({mixer.mixed_tap: note_spikes for mixer in spike_sites(decoder)}):
        yield found
