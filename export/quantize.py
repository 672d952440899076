"""Takes a float model to a quantized one, and measures what each stage gains."""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from eval.metrics import divergence, score
from export import mixed
from export.activations import quantize_activations
from export.calibration import Calibration, gather
from export.distill import distill
from export.gradients import output_hessians
from export.layerwise import Pass
from export.modes import EFFORTS
from export.plan import Plan, base_plan, weight_bytes
from export.recipe import Recipe
from export.solvers import SOLVERS, rtn
from export.transforms import transform
from export.transforms.keys import balance_keys
from export.userdata import Document
from runtime import bundle
from runtime.decoder import Decoder
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed
from runtime.layers import weighted
from runtime.model import Model, fork
from runtime.progress import stage, track

PROBE_TOKENS = 512
KEY_SAMPLES = 4
SIZE_MARGIN = 1.002  # two compilations never come out quite the same


class Ladder:
    """The KL after each stage, on the start of the check text. It is reported, and never steers a choice."""

    def __init__(self, model: Model, window: list[int]) -> None:
        self.tokens = torch.tensor([window[:PROBE_TOKENS]], device=model.decoder.norm.weight.device)
        self.vocabulary = len(model.tokenizer)
        self.expected = self.logits(model.decoder)
        self.rungs: dict[str, float] = {}

    def logits(self, decoder: Decoder) -> torch.Tensor:
        return decoder(self.tokens)[0, :, : self.vocabulary]

    def add(self, name: str, decoder: Decoder) -> None:
        self.rungs[name] = divergence(self.expected, self.logits(decoder)).mean().item()


def solve_alone(decoder: Decoder, plan: Plan, solver: str) -> Decoder:
    """Each matrix by itself, with no data."""
    solved = fork(decoder)
    for name, layer in track(weighted(solved).items()):
        layer.quantize(SOLVERS[solver].solve(layer.weight, plan[name], None))
    return solved


@torch.no_grad()
def quantize(model: Model, recipe: Recipe, documents: list[Document], probe: list[int]) -> Model:
    """The float model is transformed in place. `probe` is the text on which the stages are reported."""
    exact, solver, effort = model.decoder, SOLVERS[recipe.solver], EFFORTS[recipe.effort]
    plan = base_plan(exact, recipe)
    if recipe.target_size:
        mixed.spare_bytes(weight_bytes(exact, plan), recipe)
    # At 8 bits, rounding to nearest already costs less than the 16-bit activations do.
    fits = solver.needs_data or (effort.refined and any(grid.bits < 8 for grid in plan.values()))
    count = (recipe.calibration_samples or effort.samples) if fits else 0
    with stage("Calibration text"):
        calibration = gather(model, recipe, documents, count)
        ladder = Ladder(model, probe)

    transforms = []
    if effort.refined:
        if fits:
            with stage("Bare solver, for comparison"):
                ladder.add(f"{recipe.solver} steps, nearest codes", solve_alone(exact, plan, recipe.solver))
        with stage("Transforms"):
            transforms = transform(exact, recipe.seed)
            balance_keys(exact, calibration.samples[:KEY_SAMPLES])

    if fits:
        decoder = Fitting(model, calibration, recipe).run(plan, ladder)
    else:
        with stage("Weights"):
            decoder = solve_alone(exact, plan, recipe.solver)
            ladder.add(f"{'transforms, then ' if effort.refined else ''}{recipe.solver}", decoder)
    quantized = replace(model, decoder=decoder)
    if target := recipe.target:
        with stage("Activation ranges"):
            quantize_activations(quantized, calibration, recipe)
            ladder.add("dynamic activations" if target.dynamic else "static activations and cache", decoder)
    history = {
        "recipe": asdict(recipe),
        "transforms": transforms,
        "calibration": {"source": calibration.source, "tokens": calibration.samples.numel()},
        "stages": ladder.rungs,
        "grids": Counter(
            str(layer.quantized.grid)
            for block in decoder.blocks
            for layer in weighted(block).values()
            if layer.quantized
        ),
    }
    return replace(quantized, history=history)


class Fitting:
    """The stages that learn from calibration text. Each choice is made on samples that were held out of it."""

    def __init__(self, model: Model, calibration: Calibration, recipe: Recipe) -> None:
        self.model, self.calibration, self.recipe = model, calibration, recipe
        self.effort = EFFORTS[recipe.effort]
        self.hessians: dict[str, torch.Tensor] = {}

    def run(self, plan: Plan, ladder: Ladder) -> Decoder:
        recipe, effort, exact, samples = self.recipe, self.effort, self.model.decoder, self.calibration.samples
        targeted = bool(recipe.target_kl or recipe.target_size)
        if count := effort.gradient_samples or (effort.samples if targeted else 0):
            with stage("Loss gradients"):
                self.hessians = output_hessians(exact, samples[:count], recipe.seed)
        with stage("Weights"):
            self.solve(plan)
            steps = ["transforms and compensated rounding"] if effort.refined else []
            steps += [recipe.solver] if SOLVERS[recipe.solver].tune or not effort.refined else []
            ladder.add(", then ".join(steps), self.solution.decoder)
        if targeted:
            with stage("Mixed precision"):
                self.promote(plan)
                ladder.add("mixed precision", self.solution.decoder)
        self.hessians.clear()
        decoder = self.solution.decoder
        if effort.distill:
            with stage("Distillation"):
                trained = distill(decoder, exact, self.solution.wanted, samples, recipe.seed)
                better = self.held_out_kl(trained) < self.held_out_kl(decoder)
                decoder = trained if better else decoder
                ladder.add("distillation" if better else "distillation (no better, so discarded)", decoder)
        return decoder

    def solve(self, plan: Plan) -> None:
        samples = self.calibration.samples[: self.recipe.calibration_samples or self.effort.layer_samples]
        self.solution = Pass(self.model.decoder, plan, self.recipe, self.hessians).run(samples)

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
        recipe, exact = self.recipe, self.model.decoder
        if not (target := recipe.target):
            return partial(weight_bytes, exact)
        sized = self.finished()

        def measure(plan: Plan) -> float:
            for (name, layer), source in zip(weighted(sized.decoder).items(), weighted(exact).values(), strict=True):
                if layer.quantized and layer.quantized.grid != plan[name]:
                    layer.quantize(rtn.solve(source.weight, plan[name]))  # any codes will do
            with tempfile.TemporaryDirectory() as folder:
                target.lower(sized, Path(folder), for_host=False)
                return (Path(folder) / bundle.PHONE_PTE).stat().st_size * SIZE_MARGIN

        return measure

    def promote(self, plan: Plan) -> None:
        recipe, exact = self.recipe, self.model.decoder
        steps = mixed.promotions(exact, plan, self.solution.losses, recipe)
        if not recipe.target_kl:
            self.solve(mixed.within_size(exact, plan, steps, recipe, self.sizer()))
            return

        def attempt(grids: Plan) -> float:
            self.solve(grids)
            return self.held_out_kl(self.finished().decoder)

        predicted, measured = sum(self.solution.losses.values()), self.held_out_kl(self.finished().decoder)
        if (kl := mixed.within_kl(plan, steps, predicted, measured, recipe.target_kl, attempt)) > recipe.target_kl:
            raise CheckFailed(f"KL is {kl:.4f} with every layer promoted, so --target-kl is out of reach.")
