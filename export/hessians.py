"""Gathers and factors the Hessians that rounding works against."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime import ranks
from runtime.errors import HalfbyteError
from runtime.products import linear

NORM_CAP = 2  # no token counts as longer than this many times the median; the attention sink would swamp the rest
MISS_CAP = 1.5  # likewise for what a fit tries to predict, which makes it a robust regression
CHUNK = 1024
PIVOTS = 64


@dataclass(frozen=True)
class Feedback:
    """A Hessian, factored for rounding along one axis."""

    order: Tensor  # the channels, in the order in which they are rounded
    matrix: Tensor  # [j, k]: how much of the j-th channel's error the k-th makes up; zero unless j comes first
    costs: Tensor  # for each channel, unordered: the loss per squared error that no later one can make up
    band: int  # this many consecutive channels are rounded at once


def caps(rows: Tensor, cap: float) -> tuple[Tensor, int]:
    """Factors [tokens, 1] that shorten each row to at most `cap` times the median, and how many rows all ranks have."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).float().clamp_min(1e-20)
    everywhere = torch.cat(ranks.gathered(lengths.cpu()))
    return (cap * everywhere.median() / lengths).clamp_max(1), len(everywhere)


def moments(inputs: Tensor, misses: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The means over all ranks' tokens of x x^T and of miss x^T, for inputs [tokens, in] and misses [tokens, any]."""
    weights, count = caps(inputs, NORM_CAP)
    weights /= count**0.5
    if misses is not None:
        misses = misses * (weights * caps(misses, MISS_CAP)[0])
    width, half = inputs.shape[1], inputs.shape[1] // 2
    gram = torch.zeros(width, width, device=inputs.device)
    cross = None if misses is None else gram.new_zeros(misses.shape[1], width)
    for start in range(0, len(inputs), CHUNK):
        rows = slice(start, start + CHUNK)
        x = (inputs[rows] * weights[rows]).T.contiguous()  # float32: in bfloat16 the sum would be indefinite
        gram[:half] += linear(x[:half], x)
        gram[half:, half:] += linear(x[half:], x[half:])
        if misses is not None and cross is not None:
            cross += linear(misses[rows].T.contiguous(), x)
    gram[half:, :half] = gram[:half, half:].T
    return ranks.total(gram), None if cross is None else ranks.total(cross)


def damped(hessian: Tensor, damping: float) -> Tensor:
    """Positive definite, even with dead channels or with fewer tokens than channels."""
    result = hessian.clone()
    result.diagonal().add_(max(damping, 1e-3) * hessian.diagonal().mean().clamp_min(1e-30))
    return result


def cholesky(hessian: Tensor) -> Tensor:
    for extra in (0, 0.01, 0.1, 1):  # rounding can leave a Gram matrix slightly indefinite
        lower, failed = torch.linalg.cholesky_ex(damped(hessian, extra) if extra else hessian)
        if not failed:
            return lower
    raise HalfbyteError("A layer's activations are not finite on the calibration text, so it cannot be solved.")


def pivot_order(hessian: Tensor) -> Tensor:
    """Last go the channels that cost least given those after them, since nothing is left to make up their error."""
    left, chosen = torch.arange(len(hessian), device=hessian.device), []
    size = max(PIVOTS, len(hessian) // 16)
    while len(left) > size:
        now, later = hessian.diagonal().argsort(stable=True).split([size, len(left) - size])
        shared = torch.linalg.solve_triangular(cholesky(hessian[now][:, now]), hessian[now][:, later], upper=False)
        hessian = hessian[later[:, None], later]
        hessian -= linear(shared.T.contiguous(), shared.T)
        chosen.append(left[now])
        left = left[later]
    return torch.cat([*chosen, left[hessian.diagonal().argsort(stable=True)]]).flip(0)


def factor(hessian: Tensor, order: Tensor, band: int = 1) -> Feedback:
    """Write H = (I + U) D (I + U)^T, with U strictly upper triangular in blocks of `band` channels."""
    backward = order.flip(0)
    upper = cholesky(hessian[backward[:, None], backward]).flip(0, 1)
    costs = upper.diagonal().square()
    if band == 1:
        return Feedback(order, upper.div_(upper.diagonal().clone()).triu_(1), costs[order.argsort()], band)
    for start in range(0, len(upper), band):
        span = slice(start, start + band)
        pivot = upper[span, span].clone()
        costs[span] = pivot.square().sum(1)
        upper[:start, span] = torch.linalg.solve_triangular(pivot, upper[:start, span], upper=True, left=False)
        upper[span, span] = 0
    return Feedback(order, upper, costs[order.argsort()], band)
