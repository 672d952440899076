"""Meets --target-kl or --target-size, by solving with ever more layers promoted and measuring what would ship.

`export.weights.mixed_precision` says which layers to promote. What ships includes the activations' rounding, and the
graphs, whose size only the compiler knows.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from export.precision import CPU
from export.quantize.activations import quantize_activations
from export.recipe.settings import GridOptions, MixedPrecisionGoal
from export.solvers import SOLVERS
from export.weights import mixed_precision
from export.weights.fitting import Fitting
from export.weights.layerwise import Solution
from export.weights.plan import Plan, weight_bytes
from runtime.checkpoint.digests import digest
from runtime.model.layers import weighted
from runtime.model.model import Model, fork
from runtime.system import collectives
from runtime.system.marks import collective

# Two compilations never come out quite the same, and a context grows by whole pages.
SIZE_MARGIN, SPARE_BYTES = 1.002, 2 * 4096


@dataclass(frozen=True)
class Promoter:
    fitting: Fitting
    grids: GridOptions

    @collective
    def meet(self, goal: MixedPrecisionGoal, plan: Plan, solution: Solution) -> tuple[Solution, str | None]:
        """From the solution of `plan`, the one that meets the goal. Failing that, the nearest, and how it misses."""
        source = self.fitting.model.decoder
        steps = mixed_precision.promotions(source, plan, solution.losses, solution.probes, self.grids)
        if goal.megabytes:
            size_of = self.sizer(solution)
            if (smallest := size_of(plan) / 1e6) > goal.megabytes:
                return solution, f"With nothing promoted, the file takes {smallest:.2f} MB, past --target-size."
            return self.fitting.solve(mixed_precision.within_size(source, plan, steps, goal.megabytes, size_of)), None

        assert goal.kl
        latest, predicted = solution, sum(solution.losses.values())

        def attempt(grids: Plan) -> float:
            nonlocal latest
            latest = self.fitting.solve(grids)
            measure = self.fitting.held_out_kl
            return self.fitting.work.keep(f"kl-{digest(grids)}", lambda: measure(self.as_shipped(latest).decoder))

        kl = mixed_precision.within_kl(plan, steps, predicted, attempt(plan), goal.kl, attempt)
        if kl > goal.kl:
            return latest, f"KL is {kl:.4f} with every layer promoted, so --target-kl is out of reach."
        return latest, None

    @collective
    def as_shipped(self, solution: Solution) -> Model:
        model = replace(self.fitting.model, decoder=fork(solution.decoder))
        if self.grids.target:
            quantize_activations(model, self.fitting.calibration, self.grids.target, self.fitting.options.solver.seed)
        return model

    @collective
    def sizer(self, solution: Solution) -> Callable[[Plan], float]:
        """Gives the bytes that a plan ships as."""
        source, target = self.fitting.model.decoder, self.grids.target
        if target is None:
            return partial(weight_bytes, source)
        sized, originals = self.as_shipped(solution), weighted(source)

        def compiled(plan: Plan) -> float:
            for name, layer in weighted(sized.decoder).items():
                if layer.quantized and layer.quantized.grid != plan[name]:
                    layer.quantize(SOLVERS["rtn"](originals[name].matrix(), plan[name]).to(CPU))  # any codes will do
            with tempfile.TemporaryDirectory() as folder:
                program = target.lower(sized, Path(folder), for_host=False)
                return (Path(folder) / program.phone_file).stat().st_size * SIZE_MARGIN + SPARE_BYTES

        return lambda plan: self.fitting.work.keep(
            f"size-{digest(plan)}", lambda: collectives.parallel_map(compiled, [plan])[0]
        )
