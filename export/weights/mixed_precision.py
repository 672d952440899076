"""Automatic mixed precision: spends bytes on the layers where they remove the most KL.

Objective. Choose a grid g for each layer l, to

    minimise the sum of loss(l, g), with the sum of bytes(l, g) at most --target-size, or
    minimise the sum of bytes(l, g), with the model's KL at most --target-kl.

loss(l, g) is the layer's share of the KL. On the grid that the layer was solved on, the Hessians predict it (see
`export.solvers.rounding`). On a finer grid it is taken to fall as the squared rounding error of a few rows does.

This is a multiple-choice knapsack, and it is solved greedily. A promotion moves a layer to a finer grid, and promotions
are taken in the order of their gain per byte. The predictions only rank them: the size or the KL of the result is
measured, and a miss corrects the next attempt.

Paper: Shoham and Gersho, "Efficient Bit Allocation for an Arbitrary Set of Quantizers" (1988).
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from export.recipe.settings import GridOptions
from export.solvers import gptq
from export.weights.plan import Plan, pinned, target_grid
from runtime.checkpoint.layout import stored_together
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal

GROUP_SIZE = 32  # of the grid between 4-bit per-channel and 8-bit
ATTEMPTS = 4
AIM = 0.95  # of the target, since each attempt lands a little off its prediction


@dataclass(frozen=True)
class Promotion:
    layers: list[str]  # more than one where a checkpoint stores them as one matrix
    grid: Grid
    gain: float  # predicted KL removed
    cost: float  # bytes added

    @property
    def gain_per_byte(self) -> float:
        return self.gain / self.cost


@dataclass(frozen=True)
class Candidate:
    """A grid that a layer could have."""

    grid: Grid
    loss: float  # its predicted share of the KL
    size: float  # in bytes


def rounding_error(rows: Tensor, grid: Grid) -> float:
    """Only ratios between grids are used, so a few rows are enough. It is never zero."""
    return (gptq.solve(rows, grid).dequantize() - rows).square().sum().item() + 1e-30


def finer_grids(grid: Grid, inputs: int, options: GridOptions) -> list[Grid]:
    """Those that the target runs, for a 4-bit layer with this many inputs."""
    runs_groups = options.target is None or options.target.has_groups
    eight_bits = target_grid(options, 8, None)
    if runs_groups and not grid.group_size and inputs % GROUP_SIZE == 0:
        return [target_grid(options, 4, GROUP_SIZE), eight_bits]
    return [eight_bits]


def hull_steps(layers: list[str], loss: float, size: float, candidates: list[Candidate]) -> list[Promotion]:
    """Promotions along the lower convex hull of loss against size. Each gains less per byte than the one before."""
    steps: list[Promotion] = []
    while True:
        larger = [each for each in candidates if each.size > size]
        if not larger:
            return steps
        options = [Promotion(layers, each.grid, loss - each.loss, each.size - size) for each in larger]
        best = max(options, key=lambda step: step.gain_per_byte)
        steps.append(best)
        loss, size = loss - best.gain, size + best.cost


def promotions(
    decoder: Decoder, plan: Plan, losses: dict[str, float], probes: dict[str, Tensor], options: GridOptions
) -> list[Promotion]:
    """Every promotion that a layer could take, best first.

    By layer, `losses` holds its share of the KL under `plan`, and `probes` a few of its float rows.
    """
    fixed = pinned(decoder, options)
    layers = weighted(decoder)
    found = []
    for name, layer in layers.items():
        members = stored_together(decoder.config, name)  # they move together, and the first stands for all
        if name in fixed or not name.startswith("layers.") or plan[name].bits == 8 or name != members[0]:
            continue
        loss = sum(losses[member] for member in members)
        size = sum(plan[member].size(*layers[member].shape) for member in members)
        loss_per_error = loss / rounding_error(probes[name], plan[name])
        candidates = [
            Candidate(
                grid,
                loss=loss_per_error * rounding_error(probes[name], grid),
                size=sum(grid.size(*layers[member].shape) for member in members),
            )
            for grid in [plan[name], *finer_grids(plan[name], layer.shape[1], options)]
        ]
        found += hull_steps(members, loss, size, candidates)
    return sorted(found, key=lambda step: -step.gain_per_byte)


def spare_bytes(size: float, megabytes: float) -> float:
    """What --target-size leaves once the file, with nothing promoted, takes at least `size`."""
    if size > megabytes * 1e6:
        raise Refusal(f"With nothing promoted, the file takes at least {size / 1e6:.1f} MB. Raise --target-size.")
    return megabytes * 1e6 - size


def within_size(
    decoder: Decoder, plan: Plan, steps: list[Promotion], megabytes: float, size_of: Callable[[Plan], float]
) -> Plan:
    """The plan with the best promotions that fit --target-size, as `size_of` measures the whole file."""
    smallest = size_of(plan)
    allowed = spare_bytes(smallest, megabytes)
    budget = allowed  # for the weights alone; the file can grow by more than they do
    for _ in range(ATTEMPTS):
        promoted = spend(decoder, plan, steps, budget)
        added = size_of(promoted) - smallest
        if added <= allowed:
            return promoted
        budget *= AIM * allowed / added
    return plan


def spend(decoder: Decoder, plan: Plan, steps: list[Promotion], budget: float) -> Plan:
    """The plan after each promotion, in turn, whose bytes are still within the budget."""
    plan, layers = dict(plan), weighted(decoder)
    for step in steps:
        # Not `step.cost`, which assumes that the layer's earlier promotions were taken.
        cost = sum(step.grid.size(*layers[name].shape) - plan[name].size(*layers[name].shape) for name in step.layers)
        if cost <= budget:
            plan |= dict.fromkeys(step.layers, step.grid)
            budget -= cost
    return plan


def within_kl(
    plan: Plan, steps: list[Promotion], predicted: float, kl: float, target: float, attempt: Callable[[Plan], float]
) -> float:
    """Promote until `attempt`, which solves a plan and measures its KL, meets the target. Returns the last KL.

    `predicted` is the sum of the layers' losses under `plan`, and `kl` is what was measured there.
    """
    remaining = list(steps)
    for number in range(1, ATTEMPTS + 1):
        if kl <= target or not remaining:
            break
        # The prediction must fall by the factor that the measurement must. The last attempt promotes everything.
        goal = 0.0 if number == ATTEMPTS else predicted * target * AIM / kl
        while remaining and predicted > goal:
            step = remaining.pop(0)
            plan = plan | dict.fromkeys(step.layers, step.grid)
            predicted -= step.gain
        kl = attempt(plan)
    return kl
