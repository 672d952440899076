"""Takes a float model to a quantized one: calibration text, transforms, weights, then activation ranges."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from backends.target import Target
from eval.data.documents import Document
from export import transforms
from export.calibration.drafts import Read, draft_table
from export.calibration.samples import Calibration, gather
from export.quantize.activations import quantize_activations, widen_steps
from export.quantize.promotion import Promoter
from export.quantize.stage_scores import StageScores
from export.recipe.settings import QuantizeOptions
from export.solvers import SOLVERS
from export.transforms import Transformed
from export.weights.data_free import solve_data_free
from export.weights.fitting import Fitting
from export.weights.plan import Plan, base_plan, fitted_samples, keeps_tie, rare_share
from export.workspace.steps import Work
from runtime.checkpoint import layout
from runtime.checkpoint.digests import digest
from runtime.checkpoint.record import Rounding
from runtime.model.decoder import Decoder
from runtime.model.draft_table import DraftTable
from runtime.model.layers import frozen, grids_of
from runtime.model.model import Model
from runtime.model.norm import RMSNorm
from runtime.records.history import CalibrationUse, History
from runtime.records.serialization import from_json, to_json
from runtime.system.marks import collective
from runtime.system.progress import stage

STATIC_STAGE, DYNAMIC_STAGE = "static activations and cache", "dynamic activations"


@dataclass(frozen=True)
class Solved:
    model: Model  # the float one, with the draft table that the target wants
    decoder: Decoder
    missed_target: str | None = None  # the nearest solution is still given, so that the work is not lost


@collective
@torch.no_grad()
def quantize(model: Model, options: QuantizeOptions, documents: list[Document], probe: list[int], work: Work) -> Model:
    """A quantized copy, whose codes are mapped from `work`. `probe` is the text on which the stages are reported."""
    source, solver, target = model.decoder, options.solver, options.target
    plan = base_plan(source, options.grids)
    count = fitted_samples(plan, options)

    work = work.part("calibration", options.calibration, documents, count)
    with stage("Calibration text"):
        stored = work.keep("calibration", lambda: vars(gather(model, options.calibration, documents, count)))
        calibration = Calibration(**stored)

    # With a goal, the target's activations and graphs also decide which layers are promoted.
    goal = options.goal and (options.goal, options.grids)
    work = work.part("weights", solver, plan, rare_share(source, options), goal)
    scores = StageScores(model, probe, work)
    choices, tied = transforms.Choices(), keeps_tie(source, plan, target)
    if solver.effort.refined:
        with stage("Transforms"):
            choices = work.keep("transforms", lambda: transforms.choose(source, calibration.survey, solver.seed, tied))
    exact = Transformed(source, choices, tied)

    if count:
        solved = fit_weights(model, exact, plan, calibration, options, scores, work)
    else:
        with stage("Weights"):
            decoder = solve_data_free(exact, plan, SOLVERS[solver.name], work)
            scores.add(f"transforms, then {solver.name}" if solver.effort.refined else solver.name, decoder)
        solved = Solved(with_drafts(model, calibration, target, None, work), decoder)
    round_gains_as_stored(solved.decoder)
    quantized = replace(solved.model, decoder=solved.decoder)

    work = work.part("activations", target)
    scores = scores.continued(work)
    if target:
        with stage("Activation ranges"):
            calibrate(quantized, lambda: calibration, target, solver.seed, work)
            scores.add(STATIC_STAGE if target.static else DYNAMIC_STAGE, solved.decoder)

    history = History(
        origin=model.history.origin,
        scheme=options.grids.scheme.name,
        checks=model.history.checks,
        failed_limit=model.history.failed_limit,
        mode=f"{options.grids.scheme.name}-{solver.name}",
        recipe=options.record,
        transforms=(*model.history.transforms, *exact.steps),
        skipped_transforms=tuple(exact.skipped),
        calibration=CalibrationUse(
            calibration.source, calibration.samples.numel(), digest(documents) if documents else None
        ),
        stages=scores.by_stage,
        error_by_layer=tuple(scores.by_layer(solved.decoder, exact.rotated)),
        grids=dict(Counter(map(str, grids_of(solved.decoder.layers).values()))),
        missed_target=solved.missed_target,
    )
    return replace(quantized, history=history)


@collective
def fit_weights(
    model: Model,
    exact: Transformed,
    plan: Plan,
    calibration: Calibration,
    options: QuantizeOptions,
    scores: StageScores,
    work: Work,
) -> Solved:
    """The stages that learn from calibration text. Each choice is made on samples that were held out of it."""
    solver, effort = options.solver, options.solver.effort
    fitting = Fitting(model, exact, calibration, options, work)
    if fitting.fisher_samples:
        with stage("Loss gradients"):
            fitting.measure_fisher()
    with stage("Weights"):
        solution = fitting.solve(plan)
        steps = ["transforms and compensated rounding"] if effort.refined else []
        steps += [solver.name] if SOLVERS[solver.name].tune or not effort.refined else []
        scores.add(", then ".join(steps), solution.decoder)
    # Now, since a size target counts the table.
    fitting = replace(fitting, model=with_drafts(model, calibration, options.target, fitting.already_read(plan), work))
    missed_target = None
    if options.goal:
        with stage("Mixed precision"):
            solution, missed_target = Promoter(fitting, options.grids).meet(options.goal, plan, solution)
            scores.add("mixed precision", solution.decoder)
    decoder = solution.decoder
    if effort.distill:
        with stage("Distillation"):
            trained = fitting.distilled(solution)
            if fitting.held_out_kl(trained) < fitting.held_out_kl(decoder):
                decoder = trained
                scores.add("distillation", decoder)
            else:
                scores.add("distillation (no better, so discarded)", decoder)
    return Solved(fitting.model, decoder, missed_target)


@collective
def with_drafts(model: Model, calibration: Calibration, target: Target | None, read: Read | None, work: Work) -> Model:
    if not (target and target.checks_drafts(model.decoder)):
        return replace(model, drafts=None)
    with stage("Draft table"):
        rows = work.keep("drafts", lambda: torch.from_numpy(draft_table(model, calibration.own, read).rows))
    return replace(model, drafts=DraftTable(rows.numpy().copy()))


def round_gains_as_stored(decoder: Decoder) -> None:
    """Some families store gains shifted or scaled. With that error taken now, this model is the one that is saved."""
    for name, norm in decoder.named_modules():
        if isinstance(norm, RMSNorm):
            stored = layout.gain_to_stored(decoder.config, f"{name}.weight", norm.weight)
            norm.weight = frozen(layout.gain_from_stored(decoder.config, f"{name}.weight", stored))


@collective
def calibrate(model: Model, calibration: Callable[[], Calibration], target: Target, seed: int, work: Work) -> None:
    """Round the model's activations as the target does."""

    def measure() -> dict[str, Any]:
        quantize_activations(model, calibration() if target.static else None, target, seed)
        return to_json(Rounding.of(model.decoder))

    from_json(Rounding, work.keep("activations", measure)).apply(model.decoder, len(model.tokenizer))
    widen_steps(model, target)
