"""Evens out the key channels, which share one 8-bit scale in the cache.

A score is the sum of q_d k_d, so multiplying key channel d by f_d and dividing the query's by it changes nothing. RoPE
mixes the two channels of a pair, which must therefore share their factor. With s_d the pair's greatest length on the
calibration text, f_d = median(s) / s_d, within limits. This follows SmoothAttention in QServe (Lin et al., 2024).

Shapes: K key-value heads, D head size.
"""

from functools import partial

import torch
from torch import Tensor

from export.precision import fast_layers
from export.transforms.balance import scale_outputs
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.layers import frozen
from runtime.model.norm import RMSNorm

FACTOR_LIMITS = (1 / 64, 8)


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


@torch.no_grad()
def key_sizes(decoder: Decoder, samples: Tensor) -> dict[Attention, Tensor]:
    """s [K, D] for each attention. RoPE keeps a pair's length, so it holds at every position."""
    sizes = {}

    def measure(attention: Attention, keys: Tensor) -> None:
        squares = keys.float().square()
        pair_squares = squares + attention.config.rope.swap_halves(squares)
        sizes[attention] = pair_squares.amax((0, 2)).sqrt().clamp_min(1e-20)

    watchers = {attention.key: partial(measure, attention) for attention in decoder.mixers(Attention)}
    with watching(watchers), fast_layers(decoder.device):
        decoder.hidden(samples.to(decoder.device))
    return sizes
