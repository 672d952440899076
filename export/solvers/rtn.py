"""Round to nearest, with steps that just cover each group's range."""

from torch import Tensor

from runtime.weights import SMALLEST_SCALE, Grid, QuantizedWeight


def covering(groups: Tensor, grid: Grid) -> tuple[Tensor, Tensor | None]:
    """Scales and zero points [out, groups] that clip nothing."""
    low, high = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
    if grid.symmetric:
        return (low / grid.low).maximum(high / grid.high).clamp_min(SMALLEST_SCALE), None
    scales = ((high - low) / (grid.high - grid.low)).clamp_min(SMALLEST_SCALE)
    return scales, (grid.low - low / scales).round().clamp(grid.low, grid.high).char()


def solve(weight: Tensor, grid: Grid, _costs: Tensor | None = None) -> QuantizedWeight:
    scales, zeros = covering(grid.grouped(weight), grid)
    return QuantizedWeight.nearest(weight, grid, grid.snap(scales), zeros)
