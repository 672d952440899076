"""Observes, in eager mode, the range of every tensor that the backend quantizes."""

import torch
from torch import Tensor

from runtime import ranks
from runtime.decoder import Decoder
from runtime.engine import PIECE, EagerEngine
from runtime.hooks import watching
from runtime.progress import track
from runtime.taps import taps

SPIKE_CHANNELS = 8
SPIKE_RATIO = 6  # a side path is worth its ops once it makes the other channels' step this much finer


class Observer:
    """Remembers the least and the greatest value to pass."""

    def __init__(self) -> None:
        self.low, self.high = torch.inf, -torch.inf

    def __call__(self, x: Tensor) -> None:
        low, high = x.aminmax()
        self.low, self.high = min(self.low, low.item()), max(self.high, high.item())


@torch.no_grad()
def observe(decoder: Decoder, sequences: list[list[int]], openings: Tensor) -> dict[str, tuple[float, float]]:
    """Run long sequences one by one, and a batch of very short ones."""
    found = taps(decoder)
    observers = {name: Observer() for name in found}
    engine = EagerEngine(decoder)
    with watching({tap: observers[name] for name, tap in found.items()}):
        decoder(openings.to(decoder.device))
        for sequence in track(ranks.mine(sequences)):
            engine.rewind()
            for start in range(0, len(sequence), PIECE):
                engine.feed(sequence[start : start + PIECE])
    seen = ranks.gathered(observers)
    return {name: (min(each[name].low for each in seen), max(each[name].high for each in seen)) for name in found}


@torch.no_grad()
def find_spikes(decoder: Decoder, samples: Tensor) -> list[list[int]]:
    """For each block, the MLP channels that dwarf the rest, if there are any."""
    found: list[list[int]] = []

    def look(x: Tensor) -> None:
        peaks, channels = x.abs().amax((0, 1)).topk(SPIKE_CHANNELS + 1)
        found.append(sorted(channels[:-1].tolist()) if peaks[0] > SPIKE_RATIO * peaks[-1] else [])

    with watching({block.mlp.gated: look for block in decoder.blocks}):
        decoder.hidden(samples.to(decoder.device))
    return ranks.from_first(found)
