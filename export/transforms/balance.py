"""Foldable scalings that even out the weights, so that one step suits all of a row."""

import torch
from torch import Tensor

from export.transforms.norms import readers
from export.transforms.rotate import mix_values, random_rotation
from runtime.decoder import Decoder
from runtime.layers import Linear, frozen

WEAKEST = 0.02  # a column with less than this share of the mean power is not raised all the way


def column_sizes(linears: list[Linear]) -> Tensor:
    """The column factors of the best fit of row size times column size to the weights' magnitudes."""
    power = torch.cat([linear.weight for linear in linears]).square()
    columns = torch.ones_like(power[0])
    for _ in range(3):
        rows = (power @ (1 / columns)).clamp_min(1e-30)
        columns = (1 / rows) @ power
        columns = (columns / columns.mean().clamp_min(1e-30)).clamp_min(WEAKEST)
    return columns.sqrt()


def scale_outputs(linear: Linear, factors: Tensor) -> None:
    linear.assign(linear.weight * factors[:, None])
    if linear.bias is not None:
        linear.bias = frozen(linear.bias * factors)


def balance_columns(decoder: Decoder) -> None:
    """Move each column's size into what feeds it: a norm's gain, or the rows of the up projection."""
    for block in decoder.blocks:
        sizes = column_sizes([block.mlp.down_proj])
        block.mlp.down_proj.assign(block.mlp.down_proj.weight / sizes)
        scale_outputs(block.mlp.up_proj, sizes)
    for norm, linears in readers(decoder):
        sizes = column_sizes(linears)
        norm.weight = frozen(norm.weight * sizes)
        for linear in linears:
            linear.assign(linear.weight / sizes)


def power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.maximum(1e-6 * values[..., -1:]).clamp_min(1e-30)[..., None, :] ** exponent @ vectors.mT


def balance_values(decoder: Decoder, generator: torch.Generator) -> None:
    """Give each value head the basis in which its two projections are jointly smallest, then rotate it."""
    heads, dim = decoder.config.n_kv_heads, decoder.config.head_dim
    for block in decoder.blocks:
        v = block.self_attn.v_proj.weight.reshape(heads, dim, -1)
        o = block.self_attn.o_proj.weight.reshape(decoder.config.dim, heads, -1, dim).transpose(0, 1).flatten(1, 2)
        made, used = ((m @ m.mT).double() for m in (v, o.mT))
        made, used = (
            gram / gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30) + 1e-4 * torch.eye(dim).to(gram)
            for gram in (made, used)
        )
        root, inverse_root = power(made, 0.5), power(made, -0.5)
        bases = power(inverse_root @ power(root @ used @ root, 0.5) @ inverse_root, 0.5).float()
        rotations = torch.stack([random_rotation(dim, generator) for _ in range(heads)]).to(v.device)
        bases = rotations @ bases
        # Heads of equal size share the cache's one scale best.
        sizes = (bases @ v).norm(dim=(1, 2)).clamp_min(1e-30)
        gains = (v.norm(dim=(1, 2)).mean() / sizes).clamp(0.1, 10)
        mix_values(block.self_attn, bases * gains[:, None, None])
