"""Gathers, orders and factors the Hessians that `export.solvers.rounding` rounds against.

A linear layer computes y = W x, with W [out, in]. If rounding leaves an error E in W, the mean squared error of y is

    mean |E x|^2 = tr(E H E^T),    where H = mean x x^T [in, in], over the calibration tokens.

H is the Gram matrix of the inputs, and the field calls it the layer's Hessian. `moments` gathers it. The outputs have a
Hessian too, [out, out], which `export.weights.fisher` gathers. Either one is prepared in two steps:

1. `damped` adds to its diagonal, so that directions which the text never showed are not taken to be free.
2. `factor` takes the LDL decomposition in the order in which the channels are rounded, with the triangle on top.
   Given no order, it has `pivoted_cholesky` choose one.

       H = (I + U) D (I + U)^T,    U strictly upper triangular, D diagonal.

   Both factors belong to a regression of each channel on what is new in each later one. D[j, j], the pivot, is the mean
   square of the part of channel j that the later channels cannot predict. An error in column j of W can be made up
   for by later columns, in the shares U[j, k], except for that part. So D[j, j] is what such an error still costs.

Papers: Frantar et al., "GPTQ" (2022), for the Hessian and its damping; Chee et al., "QuIP" (2023), for the LDL form.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from runtime.model.products import linear
from runtime.system import collectives
from runtime.system.errors import HalfbyteError
from runtime.system.marks import collective

# The first token is an attention sink, whose input is so long that it would swamp all others. So no token's input
# counts as longer than this many times the median.
NORM_CAP = 2
MISS_CAP = 1.5  # the same for the targets of a fit, which makes that a robust regression
CHUNK = 1024  # tokens that are converted to float32 at once
STRIP = 512  # rows of a Gram matrix that are summed at once
LEAST_DAMPING = 1e-3  # as a share of the mean diagonal
RETRY_DAMPINGS = (0.01, 0.1, 1)
# `pivoted_cholesky` takes at least this many pivots at once, and more where that would take over PIVOT_ROUNDS rounds.
PIVOTS = 64
PIVOT_ROUNDS = 16


@dataclass(frozen=True)
class Feedback:
    """The LDL factors of a Hessian over n channels, which are a weight's columns or its rows."""

    order: Tensor  # [n]: the channels, in the order in which they are rounded
    matrix: Tensor  # U [n, n], in that order: U[j, k] is the share of the j-th channel's error that the k-th takes on
    costs: Tensor  # the diagonal of D [n], in the layer's own order: each channel's loss per squared rounding error
    band: int  # this many consecutive channels are rounded at once, so they pass no error to each other
    inverse: Tensor | None = None  # of the Hessian, in the layer's own order, if it was asked for


@collective
def length_caps(rows: Tensor, cap: float) -> tuple[Tensor, int]:
    """Factors [tokens, 1] that shorten each row to at most `cap` times the median length, and the number of rows.

    The median and the number are over all ranks.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True).float().clamp_min(1e-20)
    all_lengths = torch.cat(collectives.all_gather(lengths.cpu()))
    return (cap * all_lengths.median() / lengths).clamp_max(1), len(all_lengths)


@collective
def moments(inputs: Tensor, misses: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The Hessian, mean x x^T [in, in], and the cross moment, mean m x^T [any, in].

    `inputs` [tokens, in] holds the x. `misses` [tokens, any] holds the m: what a least-squares fit is to predict from
    x, if there is such a fit. The means are over all ranks' tokens.
    """
    token_weights, count = length_caps(inputs, NORM_CAP)
    token_weights /= count**0.5  # both sides of each product carry this, which turns the sums into means
    if misses is not None:
        miss_weights, _ = length_caps(misses, MISS_CAP)
        misses = misses * (token_weights * miss_weights)
    width = inputs.shape[1]
    gram = torch.zeros(width, width, device=inputs.device)
    cross = None if misses is None else gram.new_zeros(misses.shape[1], width)
    for start in range(0, len(inputs), CHUNK):
        tokens = slice(start, start + CHUNK)
        x = (inputs[tokens] * token_weights[tokens]).T.contiguous()  # float32: in bfloat16 the sum would be indefinite
        add_upper_gram(gram, x)
        if misses is not None and cross is not None:
            cross += linear(misses[tokens].T.contiguous(), x)
    return collectives.all_reduce(mirrored(gram)), None if cross is None else collectives.all_reduce(cross)


def add_upper_gram(total: Tensor, x: Tensor) -> None:
    """Adds x x^T, for x [channels, tokens]. That is symmetric, so most of what lies below the diagonal is left out."""
    strip = min(STRIP, -(-len(x) // 2))
    for start in range(0, len(x), strip):
        total[start : start + strip, start:] += linear(x[start : start + strip], x[start:])


def mirrored(upper: Tensor) -> Tensor:
    """Makes a matrix symmetric in place, from its upper triangle."""
    return upper.triu_().add_(upper.triu(1).T)


def damped(hessian: Tensor, damping: float) -> Tensor:
    """H + damping * mean(diag H) * I. That is positive definite even with dead channels, or too few tokens."""
    result = hessian.clone()
    result.diagonal().add_(max(damping, LEAST_DAMPING) * hessian.diagonal().mean().clamp_min(1e-30))
    return result


def cholesky(hessian: Tensor) -> Tensor:
    """The lower triangular L for which H = L L^T. Float32 can leave H slightly indefinite; it is then damped more."""
    for damping in (0, *RETRY_DAMPINGS):
        lower, failed = torch.linalg.cholesky_ex(damped(hessian, damping) if damping else hessian)
        if not failed:
            return lower
    raise HalfbyteError("A layer's activations are not finite on the calibration text, so it cannot be solved.")


def pivoted_cholesky(hessian: Tensor) -> tuple[Tensor, Tensor]:
    """The channels from last rounded to first, and the Cholesky factor of the Hessian with its channels in that order.

    The order keeps the sum of the pivots, and so the loss, small, by taking the smallest pivots first. Nothing makes up
    for the last channel's error, so that place goes to the channel with the smallest diagonal. Taking a channel leaves
    the Schur complement: the Hessian of what that channel cannot predict of the others. Its smallest diagonal gets the
    place before, and so on. GPTQ's "act order" sorts by the first diagonal alone.

    Of each Schur complement, only the diagonal and the columns that are taken are computed (the left-looking form).
    """
    size = max(PIVOTS, len(hessian) // PIVOT_ROUNDS)
    backward = torch.arange(len(hessian), device=hessian.device)
    lower, diagonal = torch.zeros_like(hessian), hessian.diagonal().clone()  # both in the channels' own order
    for start in range(0, len(hessian), size):
        backward[start:] = remaining = backward[start:][diagonal[backward[start:]].argsort(stable=True)]
        taken, rest = remaining[:size], remaining[size:]
        columns = hessian[taken][:, remaining]  # [taken, remaining]
        if start:
            earlier = lower[:, :start].index_select(0, remaining)
            columns -= linear(earlier[:size], earlier)
        corner = cholesky(columns[:, :size])
        below = torch.linalg.solve_triangular(corner, columns[:, size:], upper=False).T  # [rest, taken]
        lower[remaining, start : start + size] = torch.cat([corner, below])
        diagonal[rest] -= below.square().sum(1)
    return backward, lower.index_select(0, backward)


def reordered(square: Tensor, order: Tensor) -> Tensor:
    """`square[order][:, order]`, by the quickest route."""
    return square.index_select(0, order).gather(1, order.expand(len(order), -1))


def factor(hessian: Tensor, order: Tensor | None = None, band: int = 1, invert: bool = False) -> Feedback:
    """The factors of H = (I + U) D (I + U)^T, with the channels in `order`, or else in that of `pivoted_cholesky`.

    With a `band` above 1 this is the block LDL decomposition: D has blocks of that size on its diagonal, and U is zero
    there.
    """
    # The Cholesky factor of the reversed matrix, reversed again, is the upper triangular R for which H = R R^T.
    # With P for the diagonal blocks of R, I + U is R P^-1 and D is P P^T.
    if order is None:
        backward, lower = pivoted_cholesky(hessian)
    else:
        backward = order.flip(0)
        lower = cholesky(reordered(hessian, backward))
    order = backward.flip(0)
    inverse = reordered(torch.cholesky_inverse(lower), backward.argsort()) if invert else None
    upper = lower.flip(0, 1)
    del lower
    pivots = upper.diagonal().square()
    if band == 1:
        upper.div_(upper.diagonal().clone()).triu_(1)
    else:
        for start in range(0, len(upper), band):
            span = slice(start, start + band)
            block = upper[span, span].clone()
            pivots[span] = block.square().sum(1)
            upper[:start, span] = torch.linalg.solve_triangular(block, upper[:start, span], upper=True, left=False)
            upper[span, span] = 0
    return Feedback(order, upper, pivots[order.argsort()], band, inverse)
