"""The stages that learn from calibration text. Each choice is made on samples that were held out of it."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from eval.metrics import score
from export.calibration.samples import Calibration
from export.quantize.activations import quantize_activations
from export.quantize.stage_scores import Ladder
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from export.solvers import SOLVERS
from export.transforms import Transformed
from export.weights import mixed_precision
from export.weights.distillation import distill
from export.weights.fisher import output_hessians
from export.weights.layerwise import Pass
from export.weights.plan import Plan, weight_bytes
from export.weights.snapshots import CPU, restore, snapshot
from export.workspace.steps import Work
from runtime import bundle
from runtime.checkpoint.digests import digest
from runtime.engines.engine import EagerEngine
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.model.model import Model, fork
from runtime.system import ranks
from runtime.system.progress import stage

SIZE_MARGIN = 1.002  # two compilations never come out quite the same


class Fitting:
    def __init__(self, model: Model, exact: Transformed, calibration: Calibration, recipe: Recipe, work: Work) -> None:
        self.model, self.exact, self.calibration, self.recipe, self.work = model, exact, calibration, recipe, work
        self.effort = EFFORTS[recipe.effort]
        self.gradients: Work | None = None
        self.missed_target: str | None = None  # the nearest solution is still given, so that the work is not lost

    def run(self, plan: Plan, ladder: Ladder) -> Decoder:
        recipe, effort, samples = self.recipe, self.effort, self.calibration.samples
        targeted = bool(recipe.target_kl or recipe.target_size)
        if count := effort.gradient_samples or (effort.samples if targeted else 0):
            with stage("Loss gradients"):
                self.gradients = self.work.part("gradients")
                output_hessians(self.exact, samples[:count], recipe.seed, self.gradients)
        with stage("Weights"):
            self.solve(plan)
            steps = ["transforms and compensated rounding"] if effort.refined else []
            steps += [recipe.solver] if SOLVERS[recipe.solver].tune or not effort.refined else []
            ladder.add(", then ".join(steps), self.solution.decoder)
        if targeted:
            with stage("Mixed precision"):
                self.promote(plan)
                ladder.add("mixed precision", self.solution.decoder)
        decoder = self.solution.decoder
        if effort.distill:
            with stage("Distillation"):
                train = partial(distill, decoder, self.model.decoder, self.solution.wanted, samples, recipe.seed)
                restore(trained := fork(decoder), self.work.keep("distilled", lambda: snapshot(train())))
                better = self.held_out_kl(trained) < self.held_out_kl(decoder)
                decoder = trained if better else decoder
                ladder.add("distillation" if better else "distillation (no better, so discarded)", decoder)
        return decoder

    def solve(self, plan: Plan) -> None:
        samples = self.calibration.samples[: self.recipe.calibration_samples or self.effort.layer_samples]
        self.solution = Pass(self.exact, plan, self.recipe, self.gradients).run(samples, self.work.part(digest(plan)))

    def held_out_kl(self, decoder: Decoder) -> float:
        windows, reference = self.calibration.held_out.tolist(), EagerEngine(self.model.decoder)
        return score(EagerEngine(decoder), windows, reference, len(self.model.tokenizer)).kl or 0.0

    def finished(self) -> Model:
        """The latest solution as it would ship, activations included."""
        candidate = replace(self.model, decoder=fork(self.solution.decoder))
        quantize_activations(candidate, self.calibration, self.recipe)
        return candidate

    def sizer(self) -> Callable[[Plan], float]:
        """The bytes that a plan ships as. The graphs take room too, and only the compiler knows how much."""
        if not (target := self.recipe.target):
            return partial(weight_bytes, self.model.decoder)
        sized, originals = self.finished(), weighted(self.model.decoder)

        def compiled(plan: Plan) -> float:
            for name, layer in weighted(sized.decoder).items():
                if layer.quantized and layer.quantized.grid != plan[name]:
                    layer.quantize(SOLVERS["rtn"](originals[name].matrix(), plan[name]).to(CPU))  # any codes will do
            with tempfile.TemporaryDirectory() as folder:
                target.lower(sized, Path(folder), for_host=False)
                return (Path(folder) / bundle.PHONE_PTE).stat().st_size * SIZE_MARGIN

        return lambda plan: self.work.keep(f"size-{digest(plan)}", lambda: ranks.spread(compiled, [plan])[0])

    def promote(self, plan: Plan) -> None:
        recipe, source = self.recipe, self.model.decoder
        steps = mixed_precision.promotions(source, plan, self.solution.losses, self.solution.probes, recipe)
        if recipe.target_size:
            size_of = self.sizer()
            if (smallest := size_of(plan) / 1e6) > recipe.target_size:
                self.missed_target = f"With nothing promoted, the file takes {smallest:.2f} MB, past --target-size."
            else:
                self.solve(mixed_precision.within_size(source, plan, steps, recipe, size_of))
            return
        assert recipe.target_kl

        def attempt(grids: Plan) -> float:
            self.solve(grids)
            return self.work.keep(f"kl-{digest(grids)}", lambda: self.held_out_kl(self.finished().decoder))

        predicted = sum(self.solution.losses.values())
        if (
            kl := mixed_precision.within_kl(plan, steps, predicted, attempt(plan), recipe.target_kl, attempt)
        ) > recipe.target_kl:
            self.missed_target = f"KL is {kl:.4f} with every layer promoted, so --target-kl is out of reach."
