"""Round to nearest (RTN), the baseline: the finest grid that clips no weight, and each weight's nearest code on it.

    code = round(w / scale) + zero point,    so that    w is about (code - zero point) * scale

A group is the weights w that share a scale and a zero point: a row, or `group_size` consecutive weights of one. The
scale is also called the step, since it is the distance between neighbouring values of the grid.
"""

from torch import Tensor

from runtime.quantized.weights import SMALLEST_SCALE, Grid, QuantizedWeight


def covering(groups: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points [out, groups] whose range just covers zero and the weights [out, groups, group size]."""
    least, greatest = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    if grid.symmetric:  # the codes reach one further below zero than above it, so each side has its own need
        return (least / grid.low).maximum(greatest / grid.high).clamp_min(SMALLEST_SCALE), None
    scales = ((greatest - least) / (grid.high - grid.low)).clamp_min(SMALLEST_SCALE)
    zeros = (
        (grid.low - least / scales).round().clamp(grid.low, grid.high).char()
    )  # the least weight gets the lowest code
    return scales, zeros


def solve(weight: Tensor, grid: Grid, _costs: Tensor | None = None) -> QuantizedWeight:
    scales, zeros = covering(grid.grouped(weight), grid)
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales), zeros)
