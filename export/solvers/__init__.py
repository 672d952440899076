"""Weight solvers, one in each file. A solver chooses a matrix's scales and zero points, and gives the nearest codes.

The codes may then be chosen again by `export.solvers.rounding`, and a whole block may be tuned after that.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from export.solvers import autoround, gptq, hqq, rtn
from runtime.model.layers import SLAB
from runtime.quantized.weights import Grid, QuantizedWeight

WORKING_COPIES = 8  # tensors as large as its rows that a solver may hold at once


@dataclass(frozen=True)
class Solver:
    # Takes the weight [out, in], its grid and, if known, each input channel's loss per squared error [in].
    solve: Callable[[Tensor, Grid, Tensor | None], QuantizedWeight]
    compensates: bool = False  # rounds with error compensation, even at --effort none
    unclip: Callable[..., tuple[Tensor, QuantizedWeight]] | None = None  # given Hessians, makes up for clipping first
    tune: Callable[..., None] | None = None  # then refines each block as a whole

    def __call__(self, weight: Tensor, grid: Grid, costs: Tensor | None = None) -> QuantizedWeight:
        """Rows do not depend on each other. A search reads them many times, so it gets as many as stay in cache."""
        rows = max(1, SLAB[weight.device.type] // WORKING_COPIES // weight.shape[1])
        return QuantizedWeight.stacked([self.solve_rows(part, grid, costs) for part in weight.split(rows)])

    def solve_rows(self, weight: Tensor, grid: Grid, costs: Tensor | None) -> QuantizedWeight:
        """Codes reach further below zero than above. So where scales have signs, a group whose largest weight is
        positive is solved as its negative, and its scale takes the sign."""
        if not grid.signed_scales:
            return self.solve(weight, grid, costs)
        groups = grid.grouped(weight)
        signs = torch.where(groups.amax(-1) > -groups.amin(-1), -1.0, 1.0)
        solved = self.solve((groups * signs[..., None]).flatten(1), grid, costs)
        return replace(solved, scales=solved.scales * signs)

    @property
    def needs_data(self) -> bool:
        return self.compensates or self.tune is not None


SOLVERS = {
    "hqq": Solver(hqq.solve, unclip=hqq.unclip),
    "rtn": Solver(rtn.solve),
    "gptq": Solver(gptq.solve, compensates=True),
    "autoround": Solver(rtn.solve, tune=autoround.tune),
}
