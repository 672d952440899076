"""Gives each value head the basis in which its two projections lose least by rounding.

Attention only averages values, so any invertible B [D, D] can go into a head's value projection and come out again in
the output projection:

    V [D, dim] -> B V          O [rows, D] -> O B^-1

The noise of rounding a matrix grows with its size, and is carried on by the other one. So B minimises
||B V||^2 ||O B^-1||^2. With the Gram matrices P = V V^T and Q = O^T O, that is where B^T B is the matrix geometric
mean of P^-1 and Q:

    B^T B = P^-1/2 (P^1/2 Q P^1/2)^1/2 P^-1/2

This is the balancing transformation of control theory (Moore, 1981). It leaves a rotation free, and a random one
spreads outliers over the head's channels, as in QuaRot (Ashkboos et al., 2024).

A gate on each channel of attention's output lets only a diagonal B pass, which comes from the diagonals of P and Q.
A norm on the values lets only the rotation pass.
"""

import torch
from torch import Tensor

from runtime.model.attention import Attention
from runtime.model.layers import frozen

RIDGE = 1e-4  # added to each Gram matrix once it has norm 1, so that B stays well conditioned
SMALLEST_EIGENVALUE = 1e-6  # as a share of the largest
GAIN_LIMITS = (0.1, 10)


def matrix_power(matrices: Tensor, exponent: float) -> Tensor:
    """Of symmetric positive definite matrices, through their eigenvalues."""
    values, vectors = torch.linalg.eigh(matrices)
    values = values.maximum(SMALLEST_EIGENVALUE * values[..., -1:]).clamp_min(1e-30)
    return vectors * values[..., None, :] ** exponent @ vectors.mT


def gram(matrices: Tensor) -> Tensor:
    """M M^T for each head. It is on the CPU, since a GPU is slow at small decompositions."""
    products = (matrices @ matrices.mT).cpu().double()
    norms = products.norm(dim=(1, 2), keepdim=True).clamp_min(1e-30)
    return products / norms + RIDGE * torch.eye(products.shape[1]).to(products)


def balance_values(attention: Attention, rotations: Tensor) -> None:
    """`rotations` [K, D, D] has one for each key-value head."""
    if attention.config.value_norm:
        change_basis(attention, rotations)
        return
    heads, dim, _ = rotations.shape
    v = attention.v_proj.weight.reshape(heads, dim, -1)
    # The query heads that share a value head are stacked as rows.
    o = attention.o_proj.weight.reshape(v.shape[2], heads, -1, dim).transpose(0, 1).flatten(1, 2)
    p, q = gram(v), gram(o.mT)
    if attention.config.gated:
        p, q = (x.diagonal(dim1=1, dim2=2).diag_embed() for x in (p, q))
        rotations = torch.eye(dim).to(rotations)
    root, inverse_root = matrix_power(p, 0.5), matrix_power(p, -0.5)
    geometric_mean = inverse_root @ matrix_power(root @ q @ root, 0.5) @ inverse_root
    bases = rotations @ matrix_power(geometric_mean, 0.5).to(rotations)
    # B's scale is free too. Heads of equal size share the cache's one scale best.
    sizes = (bases @ v).norm(dim=(1, 2)).clamp_min(1e-30)
    gains = (v.norm(dim=(1, 2)).mean() / sizes).clamp(*GAIN_LIMITS)
    change_basis(attention, bases * gains[:, None, None])


def change_basis(attention: Attention, bases: Tensor) -> None:
    """Apply B [K, D, D]."""
    v, o = attention.v_proj, attention.o_proj
    heads, dim, _ = bases.shape
    v.assign((bases @ v.weight.reshape(heads, dim, -1)).flatten(0, 1))
    if v.bias is not None:
        v.bias = frozen((bases @ v.bias.reshape(heads, dim, 1)).flatten())
    columns = o.weight.reshape(len(o.weight), heads, -1, dim)
    o.assign(torch.einsum("okgd,kde->okge", columns, bases.inverse()).flatten(1))
