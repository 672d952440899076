"""Unties the head, and moves each norm's gain into the layers that read it."""

import torch

from runtime.decoder import Decoder, Norm
from runtime.layers import Linear, frozen


def readers(decoder: Decoder) -> list[tuple[Norm, list[Linear]]]:
    """Each norm of the residual stream, with the linears that take its output."""
    pairs = []
    for block in decoder.blocks:
        attention, mlp = block.self_attn, block.mlp
        pairs.append((block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]))
        pairs.append((block.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]))
    return [*pairs, (decoder.norm, [decoder.lm_head])]


def untie(decoder: Decoder) -> None:
    decoder.lm_head.assign(decoder.lm_head.weight.clone())


def fold_norms(decoder: Decoder) -> None:
    """A norm whose gain is one commutes with a rotation."""
    for norm, linears in readers(decoder):
        for linear in linears:
            linear.assign(linear.weight * norm.weight)
        norm.weight = frozen(torch.ones_like(norm.weight))
