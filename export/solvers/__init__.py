"""Weight solvers. Each is one file, and each returns the one quantized weight type."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from export.solvers import autoround, gptq, hqq, rtn
from runtime.layers import SLAB
from runtime.weights import Grid, QuantizedWeight


@dataclass(frozen=True)
class Solver:
    # (weight, grid, each input channel's loss per squared error if known) -> scales, zero points and codes
    solve: Callable[[Tensor, Grid, Tensor | None], QuantizedWeight]
    compensates: bool = False  # rounds with error compensation, even at --effort none
    tune: Callable[..., None] | None = None  # then refines each block as a whole

    def __call__(self, weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
        """Rows are solved apart, so they are taken a few at a time: a search passes over them again and again."""
        rows = max(1, SLAB[weight.device.type] // 8 // weight.shape[1])
        return QuantizedWeight.stacked([self.solve(part, grid, costs) for part in weight.split(rows)])

    @property
    def needs_data(self) -> bool:
        return self.compensates or self.tune is not None


SOLVERS = {
    "hqq": Solver(hqq.solve),
    "rtn": Solver(rtn.solve),
    "gptq": Solver(gptq.solve, compensates=True),
    "autoround": Solver(rtn.solve, tune=autoround.tune),
}
