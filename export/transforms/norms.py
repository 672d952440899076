"""Moves each norm's gain into the layers that read it."""

import torch

from runtime.model.decoder import Block, Norm
from runtime.model.layers import Linear, frozen


def readers(block: Block) -> list[tuple[Norm, list[Linear]]]:
    """Each norm of the residual stream, with the linears that take its output."""
    attention, mlp = block.self_attn, block.mlp
    return [
        (block.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
        (block.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
    ]


def fold_norms(block: Block) -> None:
    """A norm whose gain is one commutes with a rotation."""
    for norm, linears in readers(block):
        for linear in linears:
            linear.assign(linear.weight * norm.weight)
        norm.weight = frozen(torch.ones_like(norm.weight))
