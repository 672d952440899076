"""Takes a float model to a quantized one, and measures what each stage gains."""

from collections import Counter
from dataclasses import asdict, replace

import torch

from eval.metrics import divergence, score
from export import mixed
from export.activations import quantize_activations
from export.calibration import Calibration, gather
from export.distill import distill
from export.gradients import output_hessians
from export.layerwise import Pass, Solution
from export.modes import EFFORTS
from export.plan import Plan, base_plan
from export.recipe import Recipe
from export.solvers import SOLVERS
from export.transforms import transform
from export.transforms.keys import balance_keys
from export.userdata import Document
from runtime.decoder import Decoder
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed
from runtime.layers import weighted
from runtime.model import Model, fork
from runtime.progress import stage, track

PROBE_TOKENS = 512
KEY_SAMPLES = 4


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
    mixed.check_size(exact, plan, recipe)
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
        decoder = fit(model, plan, calibration, recipe, ladder)
    else:
        with stage("Weights"):
            decoder = solve_alone(exact, plan, recipe.solver)
            ladder.add(f"{'transforms, then ' if effort.refined else ''}{recipe.solver}", decoder)
    quantized = replace(model, decoder=decoder)
    if recipe.scheme.backend:
        with stage("Activation ranges"):
            quantize_activations(quantized, calibration, recipe)
            ladder.add("static activations and cache", decoder)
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


def fit(model: Model, plan: Plan, calibration: Calibration, recipe: Recipe, ladder: Ladder) -> Decoder:
    """The stages that learn from calibration text."""
    exact, effort, samples = model.decoder, EFFORTS[recipe.effort], calibration.samples
    targeted = bool(recipe.target_kl or recipe.target_size)
    hessians = {}
    if gradient_samples := effort.gradient_samples or (effort.samples if targeted else 0):
        with stage("Loss gradients"):
            hessians = output_hessians(exact, samples[:gradient_samples], recipe.seed)

    def held_out_kl(decoder: Decoder) -> float:
        return (
            score(EagerEngine(decoder), calibration.held_out.tolist(), EagerEngine(exact), len(model.tokenizer)).kl
            or 0.0
        )

    def solve(grids: Plan) -> Solution:
        return Pass(exact, grids, recipe, hessians).run(samples[: recipe.calibration_samples or effort.layer_samples])

    with stage("Weights"):
        solution = solve(plan)
        rounding = "transforms and compensated rounding" if effort.refined else recipe.solver
        ladder.add(
            f"{rounding}, then {recipe.solver}" if effort.refined and SOLVERS[recipe.solver].tune else rounding,
            solution.decoder,
        )

    def attempt(grids: Plan | None) -> float:
        """The KL of the whole model, activations included, after solving for these grids."""
        nonlocal solution
        solution = solve(grids) if grids else solution
        candidate = replace(model, decoder=fork(solution.decoder))
        if recipe.scheme.backend:
            quantize_activations(candidate, calibration, recipe)
        return held_out_kl(candidate.decoder)

    if targeted:
        with stage("Mixed precision"):
            steps = mixed.promotions(exact, plan, solution.losses, recipe)
            if recipe.target_kl:
                kl = mixed.within_kl(
                    plan, steps, sum(solution.losses.values()), attempt(None), recipe.target_kl, attempt
                )
                if kl > recipe.target_kl:
                    raise CheckFailed(
                        f"KL is {kl:.4f} with every layer promoted, so --target-kl {recipe.target_kl} is out of reach."
                    )
            else:
                solution = solve(mixed.within_size(exact, plan, steps, recipe))
            ladder.add("mixed precision", solution.decoder)
    hessians.clear()

    if not effort.distill:
        return solution.decoder
    with stage("Distillation"):
        trained = distill(solution.decoder, exact, solution.wanted, samples, recipe.seed)
        better = held_out_kl(trained) < held_out_kl(solution.decoder)
        decoder = trained if better else solution.decoder
        ladder.add("distillation" if better else "distillation (no better, so discarded)", decoder)
    return decoder
