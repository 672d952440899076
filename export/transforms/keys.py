"""Evens out the key channels, which share one 8-bit scale in the cache."""

import torch
from torch import Tensor

from export.precision import fast_layers
from export.transforms.balance import scale_outputs
from runtime.model.decoder import Attention, Decoder, Norm
from runtime.model.hooks import watching
from runtime.model.layers import frozen


def scale_keys(attention: Attention, sizes: Tensor) -> None:
    """Divide keys by their sizes [K, D], and multiply queries by them."""
    normed = isinstance(attention.k_norm, Norm)
    sizes = sizes.amax(0) if normed else sizes  # a norm's gain is shared by all heads
    factors = (sizes.median() / sizes).clamp(1 / 64, 8)
    if isinstance(attention.k_norm, Norm) and isinstance(attention.q_norm, Norm):
        attention.k_norm.weight = frozen(attention.k_norm.weight * factors)
        attention.q_norm.weight = frozen(attention.q_norm.weight / factors)
    else:
        group = attention.q_proj.shape[0] // factors.numel()
        scale_outputs(attention.k_proj, factors.flatten())
        scale_outputs(attention.q_proj, 1 / factors.repeat_interleave(group, 0).flatten())


@torch.no_grad()
def key_sizes(decoder: Decoder, samples: Tensor) -> Tensor:
    """Each RoPE pair's greatest length, [layers, K, D]. RoPE keeps a pair's length, so it holds at every position."""
    lengths = []

    def measure(keys: Tensor) -> None:
        squares = keys.float().square()
        lengths.append((squares + decoder.config.rope.swap_halves(squares)).amax((0, 2)).sqrt().clamp_min(1e-20))

    with watching({block.self_attn.key: measure for block in decoder.blocks}), fast_layers(decoder.device):
        decoder.hidden(samples.to(decoder.device))
    return torch.stack(lengths)
