"""Foldable scalings that even out the weights, so that one step suits all of a row."""

import torch
from torch import Tensor

from export.transforms.norms import readers
from export.transforms.rotate import mix_values
from runtime.model.decoder import Attention, Block
from runtime.model.layers import Linear, frozen

WEAKEST = 0.02  # a column with less than this share of the mean power is not raised all the way


def column_sizes(matrices: list[Tensor]) -> Tensor:
    """The column factors of the best fit of row size times column size to the weights' magnitudes."""
    power = torch.cat(matrices).square_()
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


def balance_columns(block: Block) -> None:
    """Move each column's size into what feeds it: a norm's gain, or the rows of the up projection."""
    sizes = column_sizes([block.mlp.down_proj.weight])
    block.mlp.down_proj.assign(block.mlp.down_proj.weight / sizes)
    scale_outputs(block.mlp.up_proj, sizes)
    for norm, linears in readers(block):
        sizes = column_sizes([linear.weight for linear in linears])
        norm.weight = frozen(norm.weight * sizes)
        for linear in linears:
            linear.assign(linear.weight / sizes)


def power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.maximum(1e-6 * values[..., -1:]).clamp_min(1e-30)[..., None, :] ** exponent @ vectors.mT


def balance_values(attention: Attention, rotations: Tensor) -> None:
    """Give each value head the basis in which its two projections are jointly smallest, then its rotation [D, D]."""
    heads, dim, _ = rotations.shape
    v = attention.v_proj.weight.reshape(heads, dim, -1)
    o = attention.o_proj.weight.reshape(v.shape[2], heads, -1, dim).transpose(0, 1).flatten(1, 2)
    made, used = ((m @ m.mT).cpu().double() for m in (v, o.mT))  # a GPU is slow at small decompositions
    made, used = (
        gram / gram.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30) + 1e-4 * torch.eye(dim).to(gram)
        for gram in (made, used)
    )
    root, inverse_root = power(made, 0.5), power(made, -0.5)
    bases = rotations @ power(inverse_root @ power(root @ used @ root, 0.5) @ inverse_root, 0.5).to(rotations)
    # Heads of equal size share the cache's one scale best.
    sizes = (bases @ v).norm(dim=(1, 2)).clamp_min(1e-30)
    gains = (v.norm(dim=(1, 2)).mean() / sizes).clamp(0.1, 10)
    mix_values(attention, bases * gains[:, None, None])
