"""Observes, in eager mode, the range of every tensor that the backend quantizes.

Reading a whole context takes time quadratic in its length. So only its first `READ_TOKENS` are read. The rest of the
cache is made up from those, and a fixed number of queries attend to it from positions up to the last.
"""

import torch
from torch import Tensor

from runtime.engines.engine import PIECE
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.kv_cache import BufferCache
from runtime.model.rope import Rope
from runtime.quantized.taps import Tap, taps
from runtime.system import ranks
from runtime.system.progress import track

READ_TOKENS = 2048
FAR_CALLS, FAR_QUERIES = 16, 64  # calls beyond those tokens, and the queries in each
SPIKE_CHANNELS = 8
SPIKE_RATIO = 6  # a side path is worth its ops once it makes the other channels' step this much finer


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

    def __init__(self, read: BufferCache, length: int, rope: Rope, context: int, key_tap: Tap) -> None:
        self.read, self.length, self.rope, self.context, self.key_tap = read, length, rope, context, key_tap

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        positions = torch.arange(self.length, device=keys.device)
        sources = torch.where(positions == 0, 0, 1 + (positions - 1) % (self.read.length - 1))
        rates, _ = self.rope.turns(self.context)
        angles = (positions - sources)[:, None] * rates.to(keys.device)
        past = self.read.keys[:, :, sources]
        moved = self.key_tap(past * angles.cos() + self.rope.swap_halves(past) * angles.sin())
        return torch.cat([moved.mT, keys], dim=3), torch.cat([self.read.values[:, :, sources], values], dim=2)


def read_to_the_end(decoder: Decoder, tokens: Tensor) -> None:
    """Run tokens [1, N] from the first position. If they do not fill the context, run some again further on."""
    config, length = decoder.config, tokens.shape[1]
    caches = [BufferCache(length) for _ in decoder.layers]
    for start in range(0, length, PIECE):
        decoder(tokens[:, start : start + PIECE], start, caches)
    calls = min(FAR_CALLS, -(-(decoder.context - length) // FAR_QUERIES))
    for call in range(calls):
        end = length + (decoder.context - length) * (call + 1) // calls
        queries = tokens[:, 1 + call * (length // calls) :][:, :FAR_QUERIES]
        start = end - queries.shape[1]
        repeated = [
            RepeatedCache(
                cache, start, config.local_rope if local else config.rope, decoder.context, block.self_attn.key
            )
            for cache, local, block in zip(caches, config.windowed, decoder.blocks, strict=True)
        ]
        decoder(queries, start, repeated)


@torch.no_grad()
def observe(decoder: Decoder, sequences: list[list[int]], openings: Tensor) -> dict[str, tuple[float, float]]:
    """Run long sequences one by one, and a batch of very short ones."""
    found = taps(decoder)
    observers = {name: Observer() for name in found}
    with watching({tap: observers[name] for name, tap in found.items()}):
        decoder(openings.to(decoder.device))
        for sequence in track(ranks.mine(sequences)):
            read_to_the_end(decoder, torch.tensor([sequence], device=decoder.device))
    seen = ranks.gathered(observers)
    return {name: (min(each[name].low for each in seen), max(each[name].high for each in seen)) for name in found}


@torch.no_grad()
def find_spikes(decoder: Decoder, samples: Tensor) -> list[list[int]]:
    """For each block, the MLP channels that dwarf the rest, if there are any."""
    found: list[list[int]] = []

    def look(x: Tensor) -> None:
        peaks, channels = x.abs().amax((0, 1)).topk(min(SPIKE_CHANNELS + 1, x.shape[-1]))
        found.append(sorted(channels[:-1].tolist()) if peaks[0] > SPIKE_RATIO * peaks[-1] else [])

    with watching({block.mlp.gated: look for block in decoder.blocks}):
        decoder.hidden(samples.to(decoder.device))
    return ranks.from_first(found)
