"""Half-quadratic quantization (Badri and Shaji, 2023), which needs no data.

It splits the rounding error into a sparse part, which a shrinkage finds, and a small dense part, which
least squares minimises. The `hqq` package moves the zero point to do that. The HTP takes no zero
point, so on a symmetric grid the same two updates move the step instead.
"""

import torch
from torch import Tensor

from export.solvers.gptq import search
from export.solvers.rtn import covering
from runtime.weights import SMALLEST_SCALE, Grid, QuantizedWeight

LP_NORM, KAPPA = 0.7, 1.01  # the package's
BETA = 0.5  # errors are in steps here; the sparse part takes those of about two steps or more
ITERATIONS = 3  # from a searched step, later ones change nothing that can be measured


def guessed_costs(groups: Tensor, grid: Grid) -> Tensor | float:
    """A row's largest weights tend to meet large inputs. At equal costs, a step for the whole row clips them."""
    if grid.group_size or grid.bits > 4:
        return 1.0
    return 1 + groups.abs() / groups.square().mean(-1, keepdim=True).sqrt().clamp_min(SMALLEST_SCALE)


def solve(weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
    from hqq.core.optimize import optimize_weights_proximal, shrink_lp_op

    groups = grid.grouped(weight)
    if not grid.symmetric:
        scales, zeros = covering(groups, grid)
        assert zeros is not None
        flat, offset, span = groups.flatten(0, 1), zeros.view(-1, 1) - float(grid.low), [0, grid.high - grid.low]
        _, _, solved = optimize_weights_proximal(flat, 1 / scales.view(-1, 1), offset, span, 1, weight.device)
        zeros = (solved.view_as(scales) + grid.low).round().clamp(grid.low, grid.high).char()  # stored as integers
        return QuantizedWeight.nearest(weight, grid, scales, zeros)

    weights = guessed_costs(groups, grid) if costs is None else grid.grouped(costs[None])
    scales, _ = search(groups, grid, weights)
    for iteration in range(ITERATIONS if grid.bits <= 4 else 0):  # at 8 bits nothing is clipped, so nothing is sparse
        exact = groups / scales[..., None]
        codes = exact.round().clamp_(grid.low, grid.high)
        dense = exact - shrink_lp_op(exact - codes, BETA * KAPPA**iteration, LP_NORM)
        weighted = codes * weights
        ratio = (dense * weighted).sum(-1) / (codes * weighted).sum(-1)
        scales = (scales * torch.nan_to_num(ratio, 1.0)).clamp_min(SMALLEST_SCALE)
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales))
