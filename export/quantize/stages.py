"""Takes a float model to a quantized one, stage by stage."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from export import transforms
from export.calibration.samples import Calibration, gather
from export.calibration.user_data import Document
from export.quantize.activations import fit_biases, quantize_activations
from export.quantize.stage_scores import Ladder
from export.recipe.idle_options import in_effect
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from export.solvers import SOLVERS
from export.weights.data_free import as_if_solved, solve_alone
from export.weights.fitting import Fitting
from export.weights.plan import base_plan, fitted_samples
from export.workspace.steps import Work
from runtime.checkpoint.record import Rounding
from runtime.model.decoder import Norm
from runtime.model.layers import frozen, grids_of
from runtime.model.model import Model
from runtime.records.history import CalibrationUse, History
from runtime.system.progress import stage

KEY_SAMPLES = 4


@torch.no_grad()
def quantize(model: Model, recipe: Recipe, documents: list[Document], probe: list[int], work: Work) -> Model:
    """A quantized copy, whose codes are mapped from `work`. `probe` is the text on which the stages are reported."""
    source, solver, effort = model.decoder, SOLVERS[recipe.solver], EFFORTS[recipe.effort]
    plan, ladder = base_plan(source, recipe), Ladder(model, probe, work)
    count = fitted_samples(plan, recipe)
    with stage("Calibration text"):
        calibration = Calibration(**work.keep("calibration", lambda: vars(gather(model, recipe, documents, count))))

    choices = {}
    if effort.refined:
        if count:
            with stage("Bare solver, for comparison"):
                ladder.add(f"{recipe.solver} steps, nearest codes", as_if_solved(source, plan, solver))
        with stage("Transforms"):
            choices = work.keep(
                "transforms", lambda: transforms.choose(source, calibration.samples[:KEY_SAMPLES], recipe.seed)
            )
    exact = transforms.Transformed(source, choices)

    missed_target = None
    if count:
        fitting = Fitting(model, exact, calibration, recipe, work)
        decoder, missed_target = fitting.run(plan, ladder), fitting.missed_target
    else:
        with stage("Weights"):
            decoder = solve_alone(exact, plan, solver, work)
            ladder.add(f"{'transforms, then ' if effort.refined else ''}{recipe.solver}", decoder)
    offset = source.config.family.norm_offset
    for norm in decoder.modules():
        if isinstance(norm, Norm):  # take the error of a stored gain now, so that the model in memory is the one saved
            norm.weight = frozen(norm.weight - offset + offset)
    quantized = replace(model, decoder=decoder)
    if target := recipe.target:
        with stage("Activation ranges"):
            calibrate(quantized, lambda: calibration, recipe, work)
            ladder.add("dynamic activations" if target.dynamic else "static activations and cache", decoder)
    history = History(
        origin=model.history.origin,
        scheme=recipe.mode[0],
        checks=model.history.checks,
        mode="-".join(recipe.mode),
        recipe=in_effect(recipe),
        transforms=(*model.history.transforms, *exact.steps),
        skipped_transforms=tuple(exact.skipped),
        calibration=CalibrationUse(calibration.source, calibration.samples.numel()),
        stages=ladder.rungs,
        error_by_layer=tuple(ladder.by_layer(decoder, exact.rotated)),
        grids=dict(Counter(map(str, grids_of(decoder.layers).values()))),
        missed_target=missed_target,
    )
    return replace(quantized, history=history)


def calibrate(model: Model, calibration: Callable[[], Calibration | None], recipe: Recipe, work: Work) -> None:
    """Round the model's activations as the recipe's target does."""

    def measure() -> dict[str, Any]:
        quantize_activations(model, calibration(), recipe)
        return asdict(Rounding.of(model.decoder))

    Rounding(**work.keep("activations", measure)).apply(model.decoder, len(model.tokenizer))
    fit_biases(model)
