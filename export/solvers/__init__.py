"""Weight solvers. Each is one file, and each returns the one quantized weight type."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from export.solvers import autoround, gptq, hqq, rtn
from runtime.weights import Grid, QuantizedWeight


@dataclass(frozen=True)
class Solver:
    # (weight, grid, each input channel's loss per squared error if known) -> scales, zero points and codes
    solve: Callable[[Tensor, Grid, Tensor | None], QuantizedWeight]
    compensates: bool = False  # rounds with error compensation, even at --effort none
    tune: Callable[..., None] | None = None  # then refines each block as a whole

    @property
    def needs_data(self) -> bool:
        return self.compensates or self.tune is not None


SOLVERS = {
    "hqq": Solver(hqq.solve),
    "rtn": Solver(rtn.solve),
    "gptq": Solver(gptq.solve, compensates=True),
    "autoround": Solver(rtn.solve, tune=autoround.tune),
}
