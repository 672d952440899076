"""Evens out the key channels, which share one 8-bit scale in the cache."""

import torch
from torch import Tensor

from export.precision import fast_layers
from export.transforms.balance import scale_outputs
from runtime.decoder import Attention, Decoder


def scale_keys(attention: Attention, factors: Tensor) -> None:
    """Multiply keys by factors [K, D/2] and divide queries by them. RoPE mixes pairs, so a pair has one factor."""
    channels = factors.repeat(1, 2)
    group = attention.q_proj.shape[0] // channels.numel()
    scale_outputs(attention.k_proj, channels.flatten())
    scale_outputs(attention.q_proj, 1 / channels.repeat_interleave(group, 0).flatten())


@torch.no_grad()
def balance_keys(decoder: Decoder, samples: Tensor) -> None:
    """Give every pair the same greatest length. RoPE keeps a pair's length, so this holds at every position."""
    lengths: dict[object, Tensor] = {}

    def measure(layer: object, _inputs: object, keys: Tensor) -> None:
        pairs = keys.float().reshape(-1, decoder.config.n_kv_heads, 2, decoder.config.head_dim // 2)
        lengths[layer] = pairs.square().sum(2).amax(0).sqrt()

    hooks = [block.self_attn.k_proj.register_forward_hook(measure) for block in decoder.blocks]
    with fast_layers(decoder.norm.weight.device):
        decoder.hidden(samples.to(decoder.norm.weight.device))
    for hook in hooks:
        hook.remove()
    for block in decoder.blocks:
        found = lengths[block.self_attn.k_proj].clamp_min(1e-20)
        scale_keys(block.self_attn, (found.median() / found).clamp(1 / 64, 8))
