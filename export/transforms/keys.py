"""Evens out the key channels, which share one 8-bit scale in the cache.

A score is the sum of q_d k_d, so multiplying key channel d by f_d and dividing the query's by it changes nothing. RoPE
mixes the two channels of a pair, which must therefore share their factor. With s_d half the width of the pair's
values, f_d = median(s) / s_d, within limits. This follows SmoothAttention in QServe (Lin et al., 2024).

It is the width that counts, and not the distance from zero, since a static cache also centres each channel. Adding a
constant to every key moves all of a query's scores alike, which the softmax does not see. That removes a bias such as
Qwen2's from the pairs that turn slowly. From a pair that goes full circle within the context, nothing can be removed.

Shapes: K key-value heads, D head size.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from export.precision import fast_layers
from export.transforms.balance import scale_outputs
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.layers import frozen
from runtime.model.norm import RMSNorm
from runtime.model.rope import Rope

FACTOR_LIMITS = (1 / 64, 8)
PLACES = 8  # positions at which each key is tried
LEAST_GAIN = 1.2  # an offset is worth its op once it makes the cache's step this much finer


def scale_keys(attention: Attention, sizes: Tensor) -> None:
    """`sizes` is s [K, D]."""
    q_norm, k_norm = attention.q_norm, attention.k_norm
    if isinstance(k_norm, RMSNorm):  # it would undo a factor before it, and its gain is shared by all heads
        sizes = sizes.amax(0)
    factors = (sizes.median() / sizes).clamp(*FACTOR_LIMITS)
    if isinstance(q_norm, RMSNorm) and isinstance(k_norm, RMSNorm):
        k_norm.weight = frozen(k_norm.weight * factors)
        q_norm.weight = frozen(q_norm.weight / factors)
    else:
        group = attention.config.n_heads // attention.config.n_kv_heads
        scale_outputs(attention.k_proj, factors.flatten())
        scale_outputs(attention.q_proj, 1 / factors.repeat_interleave(group, 0).flatten())


class Spans(NamedTuple):
    """The least and the greatest value [K, D] of each key channel, anywhere in the context."""

    low: Tensor
    high: Tensor

    def sizes(self, rope: Rope) -> Tensor:
        """s [K, D]."""
        half_widths = (self.high - self.low) / 2
        return half_widths.maximum(rope.swap_halves(half_widths)).clamp_min(1e-20)

    def offsets(self) -> list[float] | None:
        """What centres each channel, if that is worth it."""
        plain, centred = self.high.maximum(-self.low).max(), (self.high - self.low).max() / 2
        return (-(self.low + self.high) / 2).flatten().tolist() if plain > LEAST_GAIN * centred else None


@torch.no_grad()
def key_spans(decoder: Decoder, samples: Tensor) -> dict[Attention, Spans]:
    """The samples [B, N] are short, so their keys are also moved to positions all over the context."""
    spans, generator = {}, torch.Generator().manual_seed(0)
    places = torch.linspace(0, decoder.context - samples.shape[1], PLACES)

    def measure(attention: Attention, keys: Tensor) -> None:
        rope, keys = attention.config.rope, keys.float()
        # Without the jitter, a pair whose period divides the distance between places would be seen at one angle.
        jitters = torch.rand(PLACES, keys.shape[2], generator=generator) * places[1]
        distances = [places[:1], places[-1:], *(places[:-1, None] + jitters[:-1])]
        moved = (rope.moved(keys, distance.to(keys.device), decoder.context) for distance in distances)
        extremes = torch.stack([torch.stack([each.amin((0, 2)), each.amax((0, 2))]) for each in moved])
        spans[attention] = Spans(extremes[:, 0].amin(0), extremes[:, 1].amax(0))

    watchers = {attention.key: partial(measure, attention) for attention in decoder.cache_owners}
    with watching(watchers), fast_layers(decoder.device):
        decoder.hidden(samples.to(decoder.device))
    return spans
