"""Evens out the sizes of a matrix's columns, so that one step suits all of a row.

Dividing column j of W [out, in] by c_j changes nothing if input j is multiplied by c_j. That factor goes into whatever
makes the input: a norm's gain, or a row of the MLP's up projection. This is cross-layer equalisation (Nagel et al.,
2019). c is the column factor of a rank-one fit to the squared weights, W_ij^2 ~ r_i c_j^2, found as in the
Sinkhorn-Knopp iteration, by normalising rows and columns in turn.
"""

import torch
from torch import Tensor

from runtime.model.block import Branch
from runtime.model.layers import Linear, frozen
from runtime.model.mixer import Mixer
from runtime.model.norm import RMSNorm

SINKHORN_ROUNDS = 3
WEAKEST = 0.02  # a column with less than this share of the mean square is not raised all the way


def column_sizes(matrices: list[Tensor]) -> Tensor:
    """c [in], for matrices that share their inputs."""
    squares = torch.cat(matrices).square_()
    columns = torch.ones_like(squares[0])
    for _ in range(SINKHORN_ROUNDS):
        rows = (squares @ (1 / columns)).clamp_min(1e-30)
        columns = (1 / rows) @ squares
        columns = (columns / columns.mean().clamp_min(1e-30)).clamp_min(WEAKEST)
    return columns.sqrt()


def scale_outputs(linear: Linear, factors: Tensor) -> None:
    linear.assign(linear.weight * factors[:, None])
    if linear.bias is not None:
        linear.bias = frozen(linear.bias * factors)


def balance_readers(branch: Branch) -> None:
    if not isinstance(branch.norm, RMSNorm):
        return
    readers = branch.mixer.readers
    sizes = column_sizes([reader.weight for reader in readers])
    branch.norm.weight = frozen(branch.norm.weight * sizes)
    for reader in readers:
        reader.assign(reader.weight / sizes)


def balance_writer(mixer: Mixer) -> None:
    """An MLP is linear in its up projection, so the down projection's column sizes can move there."""
    if mixer.linear_reader_name:
        sizes = column_sizes([mixer.writer.weight])
        mixer.writer.assign(mixer.writer.weight / sizes)
        scale_outputs(getattr(mixer, mixer.linear_reader_name), sizes)
