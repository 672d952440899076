"""Fits and rounds the layers of one block. `export.weights.layerwise` has the method, and goes through the model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from export.precision import batched
from export.recipe.settings import SolverOptions
from export.solvers import SOLVERS
from export.solvers.hessians import Feedback, cholesky, damped, factor, moments, reordered
from export.solvers.rounding import compensate
from export.weights.fisher import OutputHessians, height, row_groups
from export.weights.plan import Plan
from runtime.model.block import Branch
from runtime.model.layers import Linear, Weighted, weighted
from runtime.model.positions import PositionInputs
from runtime.model.products import linear
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective

# A writer takes only this share of its fit. A fit to few tokens learns their noise, and the stream carries that on.
STREAM_SHARE = 0.5
# The ridge, and the damping of the output Hessian, as shares of their diagonals. These values are for AT_TOKENS
# calibration tokens, and shrink with the square root of the number, as the noise in an estimate does.
RIDGE, ROW_DAMPING, AT_TOKENS = 0.3, 0.45, 16384
ROW_BANDS = 24  # a layer's rows are rounded in this many bands, each of which makes up for those before it
WIDEST_INVERSE = 4096  # with more inputs, inverting their Hessian takes longer than making up for clipping is worth


class Both[T](NamedTuple):
    """One thing of each model."""

    exact: T
    quantized: T


Streams = Both[Tensor]  # the residual stream [samples, length, dim] at one depth


class Rounded(NamedTuple):
    weight: QuantizedWeight
    unrounded: Tensor | None  # the values that its codes round, if the solver tunes them
    losses: Tensor  # each row's share of the KL; 0 without an output Hessian

    def rows(self, span: slice) -> Rounded:
        return Rounded(
            self.weight.rows(span), None if self.unrounded is None else self.unrounded[span], self.losses[span]
        )


@dataclass(frozen=True)
class LayerFitter:
    """Fits and rounds single layers."""

    options: SolverOptions
    scarcity: float  # sqrt(AT_TOKENS / the calibration tokens)

    @property
    def unclips(self) -> bool:
        return SOLVERS[self.options.name].unclip is not None

    @collective
    def regress(self, inputs: Tensor, misses: Tensor) -> tuple[Feedback, Tensor | None]:
        """The input Hessian X^T X, factored for rounding, and F. At --effort none nothing is fitted, so F is None."""
        refined, rounding = self.options.effort.refined, self.options.rounding
        gram, cross = moments(inputs.flatten(0, 1), misses.flatten(0, 1) if refined else None)
        fit = None if cross is None else torch.cholesky_solve(cross.T, cholesky(damped(gram, RIDGE * self.scarcity)))
        del cross, misses
        gram = damped(gram, rounding.damping)
        order = None if rounding.act_order else torch.arange(len(gram), device=gram.device)
        return factor(gram, order, invert=self.unclips and len(gram) <= WIDEST_INVERSE), fit

    def round(self, matrix: Tensor, grid: Grid, columns: Feedback, output_hessian: Tensor | None) -> Rounded:
        """`output_hessian` is the Fisher information of the matrix's outputs."""
        options, solver = self.options, SOLVERS[self.options.name]
        keeps_unrounded = solver.tune is not None
        costs = columns.costs / columns.costs.mean()
        weight, losses = solver(matrix, grid, costs), matrix.new_zeros(len(matrix))
        if not (options.effort.refined or solver.compensates):
            return Rounded(weight, matrix if keeps_unrounded else None, losses)

        rows = None
        if output_hessian is not None:
            # The rows whose rounding costs most go first, while most others are left to make up for them.
            row_costs = output_hessian.diagonal() * weight.scales.abs().mean(1).square()
            hessian = damped(output_hessian + ROW_DAMPING * self.scarcity * output_hessian.diagonal().diag(), 0)
            order, band = row_costs.argsort(descending=True, stable=True), -(-len(matrix) // ROW_BANDS)
            rows = factor(hessian, order, band, invert=columns.inverse is not None)
        if solver.unclip:
            matrix, weight = solver.unclip(matrix, weight, columns, rows)
        block_size = options.rounding.block_size
        weight, unrounded = compensate(matrix, weight, columns, rows, block_size)
        if grid.group_size and not options.rounding.static_groups:
            weight, unrounded = compensate(matrix, solver(unrounded, grid, costs), columns, rows, block_size)

        if rows:  # half the sum of row cost x squared error x column cost
            losses = rows.costs * ((unrounded - weight.dequantize()).square_() @ columns.costs) / 2
        return Rounded(weight, unrounded if keeps_unrounded else None, losses)


def refitted(matrix: Tensor, fit: Tensor | None) -> Tensor:
    """A reader's weights, W + W F^T."""
    return matrix if fit is None else matrix + linear(matrix, fit)


class Stack(NamedTuple):
    """Rows of one or more layers, which are rounded as one matrix."""

    parts: dict[Linear, slice]
    grid: Grid
    hessian: Tensor | None  # of their outputs


class BlockFit:
    """Quantizes one block in place, branch by branch."""

    def __init__(self, fitter: LayerFitter, block: torch.nn.Module, grids: Plan, hessians: OutputHessians) -> None:
        """`grids` is by each layer's name in the block."""
        self.fitter, self.grids, self.hessians = fitter, grids, hessians
        self.names = {layer: name for name, layer in weighted(block).items()}
        self.losses: dict[str, float] = {}
        self.unrounded: dict[Weighted, Tensor] = {}

    @collective
    def branch(self, branch: Branch, exact: Branch, streams: Streams, positions: Both[PositionInputs]) -> Streams:
        """Takes both streams before the branch, and returns both after it. `exact` is its float twin."""
        exact_inputs, inputs = batched(exact.norm, streams.exact), batched(branch.norm, streams.quantized)
        self.fit_readers(branch, inputs, exact_inputs)

        exact_outputs = batched(exact.mixer, exact_inputs, positions.exact)
        exact_stream = streams.exact + batched(exact.out_norm, exact_outputs)
        # A writer whose output is normalised cannot close the streams' gap, so it aims at the float writer's output.
        goal = exact_outputs if branch.has_out_norm else exact_stream - streams.quantized
        mixed = batched(branch.mixer.mix, inputs, positions.quantized)
        del exact, exact_inputs, inputs, exact_outputs  # a writer has the largest Hessian, and so the peak of memory
        self.fit_writer(branch, mixed, goal)
        outputs = batched(branch.mixer.writer, mixed)
        return Streams(exact_stream, streams.quantized + batched(branch.out_norm, outputs))

    @collective
    def fit_readers(self, branch: Branch, inputs: Tensor, exact_inputs: Tensor) -> None:
        columns, fit = self.fitter.regress(inputs, exact_inputs - inputs)
        for layer in branch.mixer.readers:
            layer.assign(refitted(layer.weight, fit))
        self.round(f"{branch.name}.readers", branch.mixer.readers, columns)

    @collective
    def fit_writer(self, branch: Branch, inputs: Tensor, goal: Tensor) -> None:
        layer = branch.mixer.writer
        columns, fit = self.fitter.regress(inputs, goal - batched(layer, inputs))
        if fit is not None:
            layer.assign(layer.weight.add(fit.T, alpha=STREAM_SHARE))
            del fit
        self.round(f"{branch.name}.writer", [layer], columns)

    def stacks(self, team: str, layers: list[Linear]) -> Iterator[Stack]:
        """The rows of each group that are on one grid."""
        grids = [self.grids[self.names[layer]] for layer in layers]
        for index, spans in enumerate(row_groups(layers)):
            hessian = self.hessians.get(f"{team}.{index}")
            places = torch.arange(sum(map(height, spans))).split(list(map(height, spans)))
            for grid in dict.fromkeys(grids):
                members = [at for at, own in enumerate(grids) if own == grid]
                chosen = torch.cat([places[at] for at in members])
                parts = {layers[at]: spans[at] for at in members}
                yield Stack(parts, grid, None if hessian is None else reordered(hessian, chosen))

    @collective
    def round(self, team: str, layers: list[Linear], columns: Feedback) -> None:
        """For layers that share their inputs. Each stack of their rows is rounded by one rank."""
        device, stacks = columns.matrix.device, list(self.stacks(team, layers))

        def solve(stack: Stack) -> Rounded:
            matrix = torch.cat([layer.weight[span] for layer, span in stack.parts.items()])
            hessian = None if stack.hessian is None else stack.hessian.to(device)
            return self.fitter.round(matrix, stack.grid, columns, hessian)

        pieces: dict[Linear, list[Rounded]] = {layer: [] for layer in layers}
        for stack, rounded in zip(stacks, collectives.parallel_map(solve, stacks), strict=True):
            start = 0
            for layer, span in stack.parts.items():
                pieces[layer].append(rounded.rows(slice(start, start + height(span))))
                start += height(span)
        for layer, parts in pieces.items():
            layer.quantize(QuantizedWeight.stacked([part.weight.to(device) for part in parts]))
            self.losses[self.names[layer]] = sum(part.losses.sum().item() for part in parts)
            if unrounded := [part.unrounded.to(device) for part in parts if part.unrounded is not None]:
                self.unrounded[layer] = torch.cat(unrounded)
