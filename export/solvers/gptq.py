"""GPTQ (Frantar et al., 2022): a searched step, then the error-compensated rounding in `export.rounding`."""

import torch
from torch import Tensor

from export.solvers.rtn import covering
from runtime.weights import Grid, QuantizedWeight


def search(groups: Tensor, grid: Grid, costs: Tensor | float = 1.0) -> tuple[Tensor, Tensor | None]:
    """For each group, the step with the least weighted squared error, among fractions of the one that clips nothing."""
    widest, zeros = covering(groups, grid)
    if grid.bits > 4:  # so fine a grid gains nothing by clipping
        return widest, zeros
    shift = 0 if zeros is None else zeros[..., None].float()
    fractions = torch.linspace(0.75, 1.1, 8) if groups.shape[-1] <= 64 else torch.linspace(0.4, 1.0, 11)
    errors = []
    for fraction in fractions.tolist():
        exact = groups / (widest[..., None] * fraction)
        error = exact.round().clamp_(grid.low - shift, grid.high - shift).sub_(exact)
        errors.append(error.square_().mul_(costs).sum(-1) * fraction**2)
    return widest * fractions.to(groups.device)[torch.stack(errors).argmin(0)], zeros


def solve(weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
    scales, zeros = search(grid.grouped(weight), grid, 1.0 if costs is None else grid.grouped(costs[None]))
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales), zeros)
