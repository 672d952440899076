"""Automatic mixed precision: spends bytes on the layers where they remove the most KL."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from export.plan import EMBEDDING, HEAD, Plan, pinned, target_grid
from export.recipe import Recipe
from export.solvers import gptq
from runtime.checkpoint.layout import stored_together
from runtime.decoder import Decoder
from runtime.errors import Refusal
from runtime.layers import weighted
from runtime.weights import Grid

BLOCK = 32
ROUNDS = 4
AIM = 0.95  # of the target, since each attempt lands a little off its prediction


@dataclass(frozen=True)
class Promotion:
    layers: list[str]  # more than one where a checkpoint stores them as one matrix
    grid: Grid
    gain: float  # predicted KL removed
    cost: float  # bytes added


def error(rows: Tensor, grid: Grid) -> float:
    """Only ratios between grids are used, so a few rows are enough."""
    return (gptq.solve(rows, grid).dequantize() - rows).square().sum().item() + 1e-30


def ladder(grid: Grid, inputs: int, recipe: Recipe) -> list[Grid]:
    blocks = not grid.group_size and inputs % BLOCK == 0 and (recipe.soc.has_blocks or recipe.scheme.backend != "qnn")
    return [grid, *([target_grid(recipe, 4, BLOCK)] if blocks else []), target_grid(recipe, 8, None)]


def promotions(
    decoder: Decoder, plan: Plan, losses: dict[str, float], probes: dict[str, Tensor], recipe: Recipe
) -> list[Promotion]:
    """Every step up that a layer could take, best first."""
    fixed, layers, found = {EMBEDDING, HEAD, *pinned(decoder, recipe)}, weighted(decoder), []
    for name, layer in layers.items():
        members = stored_together(decoder.config, name)
        if name in fixed or plan[name].bits == 8 or name != members[0]:
            continue
        loss, size = sum(losses[member] for member in members), sum(plan[m].size(*layers[m].shape) for m in members)
        per_error = loss / error(probes[name], plan[name])
        rungs = [
            (grid, per_error * error(probes[name], grid), sum(grid.size(*layers[member].shape) for member in members))
            for grid in ladder(plan[name], layer.shape[1], recipe)
        ]
        while higher := [
            Promotion(members, grid, loss - less, more - size) for grid, less, more in rungs if more > size
        ]:
            best = max(higher, key=lambda step: step.gain / step.cost)
            found.append(best)
            loss, size = loss - best.gain, size + best.cost
    return sorted(found, key=lambda step: -step.gain / step.cost)


def spare_bytes(size: float, recipe: Recipe) -> float:
    """What --target-size leaves once the file, with nothing promoted, takes at least `size`."""
    assert recipe.target_size
    if size > recipe.target_size * 1e6:
        raise Refusal(f"With nothing promoted, the file takes at least {size / 1e6:.1f} MB. Raise --target-size.")
    return recipe.target_size * 1e6 - size


def within_size(
    decoder: Decoder, plan: Plan, steps: list[Promotion], recipe: Recipe, size_of: Callable[[Plan], float]
) -> Plan:
    """The best promotions that fit, as `size_of` measures them."""
    smallest = size_of(plan)
    room = allowed = spare_bytes(smallest, recipe)
    for _ in range(ROUNDS):
        promoted = spend(decoder, plan, steps, room)
        if (added := size_of(promoted) - smallest) <= allowed:
            return promoted
        room *= AIM * allowed / added
    return plan


def spend(decoder: Decoder, plan: Plan, steps: list[Promotion], room: float) -> Plan:
    plan, layers = dict(plan), weighted(decoder)
    for step in steps:
        cost = sum(step.grid.size(*layers[name].shape) - plan[name].size(*layers[name].shape) for name in step.layers)
        if cost <= room:
            plan, room = plan | dict.fromkeys(step.layers, step.grid), room - cost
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
            plan, predicted = plan | dict.fromkeys(step.layers, step.grid), predicted - step.gain
        kl = attempt(plan)
    return kl
