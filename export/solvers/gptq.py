"""GPTQ's choice of scales. Its error-compensated rounding, which every effort also uses, is in rounding.py.

Objective. For each group of weights w, find the scale s that minimises

    sum over k of c[k] * (w[k] - s * code[k])^2,    code = round(w / s), clipped to the grid

    w  [group size]  the group's weights
    c  [group size]  each input channel's cost: its pivot in the layer's Hessian (see `export.solvers.hessians`), or 1

A smaller scale rounds most weights more finely, but clips the largest. The sum has many local minima, so a few
fractions of the scale that clips nothing are tried.

Paper: Frantar et al., "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers" (2022).
"""

import torch
from torch import Tensor

from export.solvers.rtn import covering
from runtime.quantized.weights import Grid, QuantizedWeight

# The fractions to try: the first, the last, and how many. A small group has few outliers, so it gains little by
# clipping, but its weights may happen to suit a slightly larger scale.
SMALL_GROUP = 64
SMALL_GROUP_FRACTIONS = 0.75, 1.1, 8
LARGE_GROUP_FRACTIONS = 0.4, 1.0, 11


def search(groups: Tensor, grid: Grid, costs: Tensor | float = 1.0) -> tuple[Tensor, Tensor | None]:
    """The best scales [out, groups] for weights [out, groups, group size], and the covering grid's zero points."""
    covering_scales, zeros = covering(groups, grid)
    if grid.bits > 6:  # so fine a grid gains nothing by clipping
        return covering_scales, zeros
    offset = 0 if zeros is None else zeros[..., None].float()
    fractions = torch.linspace(*(SMALL_GROUP_FRACTIONS if groups.shape[-1] <= SMALL_GROUP else LARGE_GROUP_FRACTIONS))
    losses = []
    for fraction in fractions.tolist():
        in_steps = groups / (covering_scales[..., None] * fraction)
        error = in_steps.round().clamp_(grid.low - offset, grid.high - offset).sub_(in_steps)
        losses.append(error.square_().mul_(costs).sum(-1) * fraction**2)  # in squared covering steps, for all alike
    best = torch.stack(losses).argmin(0)
    return covering_scales * fractions.to(groups.device)[best], zeros


def solve(weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
    scales, zeros = search(grid.grouped(weight), grid, 1.0 if costs is None else grid.grouped(costs[None]))
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales), zeros)
