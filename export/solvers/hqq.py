"""Half-quadratic quantization (HQQ), whose choice of scales needs no data.

Objective. For each group of weights w, minimise the p-norm of the rounding error, with p below 1, so that a few clipped
outliers count for little. Half-quadratic splitting gives the outliers' errors a variable e of their own:

    minimise    |e|_p^p  +  beta / 2 * sum over k of c[k] * (w[k] / s - code[k] - e[k])^2

    w     [group size]  the group's weights
    s                   its scale, so that w / s, and every error here, is in steps of the grid
    code  [group size]  round(w / s), clipped to the grid
    e     [group size]  the sparse part of the error
    c     [group size]  each weight's cost: from the layer's Hessian if that is known, or else guessed

Two updates alternate, while beta grows by a factor of kappa:

1. e = shrink(w / s - code), a soft threshold that keeps only large errors. It takes no account of c.
2. The grid is fitted by least squares to the weights less e.

The paper, and the `hqq` package, fit the zero point in the second update. A grid with zero points gets just that. The
phones' kernels take no zero point, so on a symmetric grid the second update fits the scale, from a searched start.
Where the layer's Hessians are known, `unclip` also has the other weights make up for e.

Paper: Badri and Shaji, "Half-Quadratic Quantization of Large Machine Learning Models" (2023).
"""

from dataclasses import replace

import torch
from torch import Tensor

from export.solvers.gptq import search
from export.solvers.hessians import Feedback
from export.solvers.rtn import covering
from runtime.model.products import linear
from runtime.quantized.weights import SMALLEST_SCALE, Grid, QuantizedWeight

LP_NORM = 0.7  # p, as in the package
KAPPA = 1.01  # as in the package
BETA = 0.5  # the sparse part then takes errors of about two steps or more
ITERATIONS = 3  # from a searched scale, later ones change nothing that can be measured
UNCLIP_ROUNDS = 2
MARGIN = 0.2  # in steps: a weight this far beyond the grid's end is left to the rounding
FINER = 0.95  # the factor on a row's step, where its clipping is made up for


def guessed_costs(groups: Tensor, grid: Grid) -> Tensor | float:
    """Costs without data, 1 + |w| / rms(w), for a 4-bit grid with one scale for a whole row.

    A row's largest weights tend to meet large inputs, and at equal costs such a grid would clip them.
    """
    if grid.group_size or grid.bits > 4:
        return 1.0
    rms = groups.square().mean(-1, keepdim=True).sqrt().clamp_min(SMALLEST_SCALE)
    return 1 + groups.abs() / rms


def fit_zero_points(groups: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """The covering scales [out, groups], and the package's zero points, rounded to the integers that are stored."""
    from hqq.core.optimize import optimize_weights_proximal

    scales, zeros = covering(groups, grid)
    assert zeros is not None
    # The package takes a group in each row, the scales' inverses, and codes that count from 0.
    unsigned_zeros = zeros.view(-1, 1) - float(grid.low)
    code_range = [0, grid.high - grid.low]
    _, _, fitted = optimize_weights_proximal(
        groups.flatten(0, 1), 1 / scales.view(-1, 1), unsigned_zeros, code_range, axis=1, device=groups.device
    )
    return scales, (fitted.view_as(scales) + grid.low).round().clamp(grid.low, grid.high).char()


def fit_scales(groups: Tensor, grid: Grid, costs: Tensor | float) -> Tensor:
    """Scales [out, groups] on a symmetric grid, for weights [out, groups, group size]."""
    from hqq.core.optimize import shrink_lp_op

    scales, _ = search(groups, grid, costs)
    if grid.bits > 4:  # nothing is clipped, so no error is sparse
        return scales
    for iteration in range(ITERATIONS):
        in_steps = groups / scales[..., None]
        codes = in_steps.round().clamp_(grid.low, grid.high)
        sparse = shrink_lp_op(in_steps - codes, BETA * KAPPA**iteration, LP_NORM)
        # The factor r that minimises the sum of c * (in_steps - sparse - r * code)^2. Codes of zero give 0 / 0.
        weighted_codes = codes * costs
        factor = ((in_steps - sparse) * weighted_codes).sum(-1) / (codes * weighted_codes).sum(-1)
        scales = (scales * torch.nan_to_num(factor, 1.0)).clamp_min(SMALLEST_SCALE)
    return scales


def solve(weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
    groups = grid.grouped(weight)
    if not grid.symmetric:
        return QuantizedWeight.nearest(weight, grid, *fit_zero_points(groups, grid))
    scales = fit_scales(groups, grid, guessed_costs(groups, grid) if costs is None else grid.grouped(costs[None]))
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales))


def unclip(
    matrix: Tensor, start: QuantizedWeight, columns: Feedback, rows: Feedback | None
) -> tuple[Tensor, QuantizedWeight]:
    """Moves a matrix W into its grid's range at the least loss, and gives it with the steps to round it on.

    Rounding lets only later weights make up for a clipped one. Here all others do. The split is the same as above: the
    sparse part e is whatever lies beyond the grid's ends, and two updates alternate.

    1. e = the part of (moved + e) that is out of range.
    2. moved = W - A^T e B. For a Hessian H, row k of H^-1 / diag(H^-1) is the cheapest change that moves channel k
       by 1. B is that matrix for the inputs' Hessian, and A for the outputs'.

    Clipping then costs less, so a finer step pays.
    """
    grid = start.grid
    if grid.bits > 4 or columns.inverse is None:
        return matrix, start
    if not grid.group_size:
        start = replace(start, scales=grid.snap(start.scales * FINER))
    scales, zeros = start.scales[..., None], 0 if start.zeros is None else start.zeros[..., None]
    low, high = (grid.low - MARGIN - zeros) * scales, (grid.high + MARGIN - zeros) * scales
    if grid.signed_scales:
        low, high = low.minimum(high), low.maximum(high)
    row_inverse = None if rows is None else rows.inverse
    moved, sparse = matrix, torch.zeros_like(matrix)
    for _ in range(UNCLIP_ROUNDS):
        wanted = grid.grouped(moved + sparse)
        sparse = (wanted - wanted.clamp(low, high)).flatten(1)
        shift = linear(sparse / columns.inverse.diagonal(), columns.inverse)
        if row_inverse is not None:
            shift = linear(row_inverse, (shift / row_inverse.diagonal()[:, None]).T)
        moved = matrix - shift
    return moved, start
