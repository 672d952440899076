"""Automatic mixed precision: spends bytes on the layers where they remove the most KL."""

from collections.abc import Callable
from dataclasses import dataclass

from export.plan import EMBEDDING, HEAD, Plan, file_bytes, pinned, target_grid
from export.recipe import Recipe
from export.solvers import gptq
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import Weighted, weighted
from runtime.weights import Grid

BLOCK = 32
PROBE_ROWS = 32
ROUNDS = 4
AIM = 0.95  # of the target KL, since each solve lands a little off its prediction


@dataclass(frozen=True)
class Promotion:
    layer: str
    grid: Grid
    gain: float  # predicted KL removed
    cost: float  # bytes added


def error(layer: Weighted, grid: Grid) -> float:
    """Only ratios between grids are used, so a few rows are enough."""
    rows = layer.weight[:: max(1, layer.shape[0] // PROBE_ROWS)]
    return (gptq.solve(rows, grid).dequantize() - rows).square().sum().item() + 1e-30


def promotions(decoder: Decoder, plan: Plan, losses: dict[str, float], recipe: Recipe) -> list[Promotion]:
    """Every step up that a layer could take, best first."""
    fixed, found = {EMBEDDING, HEAD, *pinned(decoder, recipe)}, []
    for name, layer in weighted(decoder).items():
        if name in fixed or plan[name].bits == 8:
            continue
        ladder = [plan[name], target_grid(recipe, 8, None)]
        if (
            not plan[name].group_size
            and layer.shape[1] % BLOCK == 0
            and (recipe.soc.has_blocks or not recipe.scheme.backend)
        ):
            ladder.insert(1, target_grid(recipe, 4, BLOCK))
        errors = [error(layer, grid) for grid in ladder]
        rungs = [
            (grid, losses[name] * e / errors[0], grid.size(*layer.shape))
            for grid, e in zip(ladder, errors, strict=True)
        ]
        _, loss, size = rungs[0]
        while higher := [Promotion(name, g, loss - less, more - size) for g, less, more in rungs if more > size]:
            best = max(higher, key=lambda step: step.gain / step.cost)
            found.append(best)
            loss, size = loss - best.gain, size + best.cost
    return sorted(found, key=lambda step: -step.gain / step.cost)


def check_size(decoder: Decoder, plan: Plan, recipe: Recipe) -> None:
    smallest = file_bytes(decoder, plan, recipe) / 1e6
    if recipe.target_size and smallest > recipe.target_size:
        raise Refusal(
            f"The file takes about {smallest:.1f} MB with nothing promoted. Raise --target-size, or add --head-bits 4."
        )


def within_size(decoder: Decoder, plan: Plan, steps: list[Promotion], recipe: Recipe) -> Plan:
    assert recipe.target_size
    plan, room, layers = dict(plan), recipe.target_size * 1e6 - file_bytes(decoder, plan, recipe), weighted(decoder)
    for step in steps:
        cost = step.grid.size(*layers[step.layer].shape) - plan[step.layer].size(*layers[step.layer].shape)
        if cost <= room:
            plan[step.layer], room = step.grid, room - cost
    return plan


def within_kl(
    plan: Plan, steps: list[Promotion], predicted: float, kl: float, target: float, attempt: Callable[[Plan], float]
) -> float:
    """Promote until `attempt`, which solves a plan and measures it, meets the target. Returns the last measurement."""
    plan, remaining = dict(plan), list(steps)
    for round_ in range(1, ROUNDS + 1):
        if kl <= target or not remaining:
            break
        allowed = 0.0 if round_ == ROUNDS else predicted * target * AIM / kl
        while remaining and predicted > allowed:
            step = remaining.pop(0)
            plan[step.layer], predicted = step.grid, predicted - step.gain
        kl = attempt(plan)
    return kl
