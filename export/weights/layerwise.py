"""The layer-wise fit: quantizes a model one layer at a time, and has each layer undo some of the error made before it.

Two residual streams run side by side over the calibration text: the float model's, and that of the layers quantized
so far. Rounding a layer to copy its float self would pass their gap on. So each layer is first moved, by a ridge
regression, towards what the float model computes there, and is only then rounded. This is quantization error
propagation (QEP; Arai and Ichikawa, 2025).

    W   [out, in]      a layer's float weights
    X   [tokens, in]   its inputs in the quantized model
    M   [tokens, any]  the miss: what it should get or give, less what it does

    F = argmin ||X F - M||^2 + ridge ||F||^2 = (X^T X + ridge I)^-1 X^T M

A branch (see runtime/model/block.py) has two kinds of layer:

- A reader misses on its inputs: M = X_float - X. Since X + X F estimates X_float, W becomes W + W F^T.
- The writer misses on its outputs: M = (the float stream after the branch) - (the quantized stream before it) - X W^T.
  Since X F estimates that, W becomes W + STREAM_SHARE F^T. If a norm follows the writer, its output cannot close the
  gap, and M is the float writer's output less its own.

The fit is a robust one: `solvers/hessians.py` first shortens the longest rows of X and of M, such as the sink's.
The solver then picks each row's steps, and `solvers/rounding.py` the codes. X^T X serves both the fit and the rounding.

Under torchrun each rank carries its share of the samples, so X^T X and X^T M are sums over the ranks.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from export.precision import CPU, batched, fast_layers
from export.recipe.settings import SolverOptions
from export.solvers import SOLVERS
from export.solvers.hessians import Feedback, cholesky, damped, factor, moments, pivot_order
from export.solvers.rounding import compensate
from export.transforms import Transformed
from export.weights import data_free
from export.weights.plan import HEAD, Plan
from export.weights.snapshots import Snapshot, restore, snapshot
from export.workspace.steps import Work
from runtime.model.block import Branch
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, Weighted, weighted
from runtime.model.model import fork
from runtime.model.positions import PositionInputs
from runtime.model.products import linear
from runtime.quantized.bands import NARROW, bands
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

# A writer takes only this share of its fit. A fit to few tokens learns their noise, and the stream carries that on.
STREAM_SHARE = 0.5
# The ridge, and the damping of the output Hessian, as shares of their diagonals. These values are for AT_TOKENS
# calibration tokens, and shrink with the square root of the number, as the noise in an estimate does.
RIDGE, ROW_DAMPING, AT_TOKENS = 0.3, 0.2, 16384
ROW_BANDS = 24  # a layer's rows are rounded in this many bands, each of which makes up for those before it
FREQUENCY_TOKENS = 512  # positions on which the head's rarest tokens are found
PROBE_ROWS = 32


@dataclass
class Solution:
    """A quantized decoder, and what later stages need to know of each of its layers, by name."""

    decoder: Decoder
    losses: dict[str, float] = field(default_factory=dict)  # its share of the KL, as the Hessians predict it
    probes: dict[str, Tensor] = field(default_factory=dict)  # a few of its float rows, for mixed precision
    unrounded: dict[str, Tensor] = field(default_factory=dict)  # the values that its codes round, for distillation


class Streams(NamedTuple):
    """The residual stream [samples, length, dim] at one depth, in both models."""

    exact: Tensor
    quantized: Tensor


class Rounded(NamedTuple):
    weight: QuantizedWeight
    unrounded: Tensor | None  # the values that its codes round, if a later stage needs them
    loss: float  # its share of the KL; 0 without an output Hessian


@dataclass(frozen=True)
class LayerFitter:
    """Fits and rounds single layers."""

    options: SolverOptions
    scarcity: float  # sqrt(AT_TOKENS / the calibration tokens)

    @collective
    def regress(self, inputs: Tensor, misses: Tensor) -> tuple[Feedback, Tensor | None]:
        """The input Hessian X^T X, factored for rounding, and F. At --effort none nothing is fitted, so F is None."""
        refined, rounding = self.options.effort.refined, self.options.rounding
        gram, cross = moments(inputs.flatten(0, 1), misses.flatten(0, 1) if refined else None)
        fit = None if cross is None else torch.cholesky_solve(cross.T, cholesky(damped(gram, RIDGE * self.scarcity)))
        del cross, misses
        gram = damped(gram, rounding.damping)
        order = pivot_order(gram) if rounding.act_order else torch.arange(len(gram), device=gram.device)
        return factor(gram, order), fit

    def round(self, matrix: Tensor, grid: Grid, columns: Feedback, output_hessian: Tensor | None) -> Rounded:
        """`output_hessian` is the Fisher information of the layer's outputs, or its diagonal alone."""
        options, solver = self.options, SOLVERS[self.options.name]
        keeps_unrounded = solver.tune is not None or options.effort.distill
        costs = columns.costs / columns.costs.mean()
        weight = solver(matrix, grid, costs)
        if not (options.effort.refined or solver.compensates):
            return Rounded(weight, matrix if keeps_unrounded else None, 0.0)

        rows = None
        if output_hessian is not None and output_hessian.ndim == 2:
            # The rows whose rounding costs most go first, while most others are left to make up for them.
            row_costs = output_hessian.diagonal() * weight.scales.mean(1).square()
            hessian = damped(output_hessian + ROW_DAMPING * self.scarcity * output_hessian.diagonal().diag(), 0)
            rows = factor(hessian, row_costs.argsort(descending=True, stable=True), -(-len(matrix) // ROW_BANDS))
        block_size = options.rounding.block_size
        weight, unrounded = compensate(matrix, weight, columns, rows, block_size)
        if grid.group_size and not options.rounding.static_groups:
            weight, unrounded = compensate(matrix, solver(unrounded, grid, costs), columns, rows, block_size)

        loss = 0.0
        if output_hessian is not None:  # half the sum of row cost x squared error x column cost
            squared_error = (unrounded - weight.dequantize()).square_()
            loss = ((rows.costs if rows else output_hessian) @ squared_error @ columns.costs).item() / 2
        return Rounded(weight, unrounded if keeps_unrounded else None, loss)


def refitted(matrix: Tensor, fit: Tensor | None) -> Tensor:
    """A reader's weights, W + W F^T."""
    return matrix if fit is None else matrix + linear(matrix, fit)


class BlockFit:
    """Quantizes one block in place, branch by branch."""

    def __init__(self, fitter: LayerFitter, block: torch.nn.Module, grids: Plan, hessians: dict[str, Tensor]) -> None:
        """`grids` and the output `hessians` are by each layer's name in the block."""
        self.fitter, self.grids, self.hessians = fitter, grids, hessians
        self.names = {layer: name for name, layer in weighted(block).items()}
        self.losses: dict[str, float] = {}
        self.unrounded: dict[Weighted, Tensor] = {}

    @collective
    def branch(self, branch: Branch, exact: Branch, streams: Streams, positions: PositionInputs) -> Streams:
        """Takes both streams before the branch, and returns both after it. `exact` is its float twin."""
        exact_inputs, inputs = batched(exact.norm, streams.exact), batched(branch.norm, streams.quantized)
        self.fit_readers(branch.mixer.readers, inputs, exact_inputs)

        exact_outputs = batched(exact.mixer, exact_inputs, positions)
        exact_stream = streams.exact + batched(exact.out_norm, exact_outputs)
        # A writer whose output is normalised cannot close the streams' gap, so it aims at the float writer's output.
        goal = exact_outputs if branch.has_out_norm else exact_stream - streams.quantized
        mixed = batched(branch.mixer.mix, inputs, positions)
        del exact, exact_inputs, inputs, exact_outputs  # a writer has the largest Hessian, and so the peak of memory
        self.fit_writer(branch.mixer.writer, mixed, goal)
        outputs = batched(branch.mixer.writer, mixed)
        return Streams(exact_stream, streams.quantized + batched(branch.out_norm, outputs))

    @collective
    def fit_readers(self, layers: list[Linear], inputs: Tensor, exact_inputs: Tensor) -> None:
        columns, fit = self.fitter.regress(inputs, exact_inputs - inputs)
        for layer in layers:
            layer.assign(refitted(layer.weight, fit))
        self.round(layers, columns)

    @collective
    def fit_writer(self, layer: Linear, inputs: Tensor, goal: Tensor) -> None:
        columns, fit = self.fitter.regress(inputs, goal - batched(layer, inputs))
        if fit is not None:
            layer.assign(layer.weight.add(fit.T, alpha=STREAM_SHARE))
            del fit
        self.round([layer], columns)

    @collective
    def round(self, layers: list[Linear], columns: Feedback) -> None:
        """For layers that share their inputs. Each is rounded by one rank."""
        device = columns.matrix.device

        def solve(layer: Linear) -> Rounded:
            hessian = self.hessians.get(self.names[layer])
            hessian = None if hessian is None else hessian.to(device)
            return self.fitter.round(layer.weight, self.grids[self.names[layer]], columns, hessian)

        for layer, rounded in zip(layers, collectives.parallel_map(solve, layers), strict=True):
            layer.quantize(rounded.weight.to(device))
            self.losses[self.names[layer]] = rounded.loss
            if rounded.unrounded is not None:
                self.unrounded[layer] = rounded.unrounded.to(device)


@dataclass(frozen=True)
class LayerwiseFit:
    """One pass over a model."""

    exact: Transformed  # the float model
    plan: Plan
    options: SolverOptions
    rare_share: float  # of the head's bands, which get 4 bits
    fisher: Work | None  # holds each block's output Hessians, if they were measured

    @collective
    @torch.no_grad()
    def run(self, samples: Tensor, work: Work) -> Solution:
        """Each finished block goes to `work`, with the streams after it, so that a stopped pass goes on from there."""
        fitter = LayerFitter(self.options, (AT_TOKENS / samples.numel()) ** 0.5)
        decoder = data_free.start(self.exact, self.plan, SOLVERS[self.options.name], work)
        if not work.has("head"):
            streams = self.fit_blocks(fitter, decoder, samples, work)
            work.save("head", self.fit_head(fitter, decoder, streams))
        restore(decoder.lm_head, work.load("head"))
        solution = Solution(decoder)
        for index, block in enumerate(decoder.blocks):
            solved = work.load(f"block-{index}")
            restore(block, solved)
            for table in ("losses", "probes", "unrounded"):
                getattr(solution, table).update({f"layers.{index}.{name}": x for name, x in solved[table].items()})
        return solution

    @collective
    def fit_blocks(self, fitter: LayerFitter, decoder: Decoder, samples: Tensor, work: Work) -> Streams:
        source, count = self.exact.source, len(decoder.layers)
        with fast_layers(source.device):
            positions = source.position_inputs(samples.shape[1])
        done = next((index for index in range(count, 0, -1) if work.has(f"streams-{index}")), 0)
        if done:
            streams = Streams(*(stream.to(source.device) for stream in work.load(f"streams-{done}")))
        else:
            tokens = own_share(samples).to(source.device)
            streams = Streams(self.exact.rotated(source.embed(tokens)), decoder.embed(tokens))
        for index in track(range(done, count)):
            solved, streams = self.fit_block(fitter, index, streams, positions[index])
            work.save(f"block-{index}", solved)
            work.save(f"streams-{index + 1}", tuple(streams))
            if work.has(f"streams-{index + 1}"):  # on every rank
                work.drop(f"streams-{index}")
        return streams

    @collective
    def fit_block(
        self, fitter: LayerFitter, index: int, entering: Streams, positions: PositionInputs
    ) -> tuple[Snapshot, Streams]:
        exact = self.exact.block(index)
        block = fork(exact)
        probes = {name: x.weight[:: max(1, x.shape[0] // PROBE_ROWS)].clone() for name, x in weighted(exact).items()}
        grids = {name: self.plan[f"layers.{index}.{name}"] for name in weighted(block)}
        fit = BlockFit(fitter, block, grids, self.fisher.load(f"hessians-{index}") if self.fisher else {})
        exact_branches, streams = exact.branches, entering
        del exact  # so that each float branch is freed once it has been used
        for branch in block.branches:
            streams = fit.branch(branch, exact_branches.pop(0), streams, positions)

        if tune := SOLVERS[self.options.name].tune:
            inputs = entering.quantized if self.options.autoround.quantized_inputs else entering.exact
            tune(block, fit.unrounded, inputs, streams.exact, positions, self.options.autoround)
            streams = Streams(streams.exact, batched(block, entering.quantized, positions))
        kept = {fit.names[layer]: matrix for layer, matrix in fit.unrounded.items() if self.options.effort.distill}
        return snapshot(block) | {"losses": fit.losses, "probes": probes, "unrounded": kept}, streams

    @collective
    def fit_head(self, fitter: LayerFitter, decoder: Decoder, streams: Streams) -> Snapshot:
        """A reader too, but so tall that it is solved in bands of rows."""
        inputs, exact_inputs = decoder.norm(streams.quantized), self.exact.norm(streams.exact)
        columns, fit = fitter.regress(inputs, exact_inputs - inputs)
        spans = bands(decoder.config.vocab_size)
        rare = self.rarest_bands(spans, exact_inputs)

        def solve(index: int) -> QuantizedWeight:
            grid = NARROW if index in rare else self.plan[HEAD]
            return fitter.round(refitted(self.exact.head(spans[index]), fit), grid, columns, None).weight.to(CPU)

        whole = QuantizedWeight.stacked(collectives.parallel_map(solve, range(len(spans))))
        decoder.lm_head.quantize(replace(whole, grid=self.plan[HEAD], narrow_bands=tuple(sorted(rare))))
        return snapshot(decoder.lm_head)

    @collective
    def rarest_bands(self, spans: list[slice], exact_inputs: Tensor) -> list[int]:
        """The bands of the head whose tokens the float model is least likely to pick."""
        if not self.rare_share:
            return []
        stride = (1 + exact_inputs.shape[:2].numel() // FREQUENCY_TOKENS) | 1  # odd, so that it meets every position
        rows = exact_inputs.flatten(0, 1)[::stride]
        probabilities = torch.cat([linear(rows, self.exact.head(span)) for span in spans], 1).softmax(-1).mean(0)
        by_band = collectives.all_reduce(torch.stack([probabilities[span].sum() for span in spans]))
        return by_band.argsort()[: int(self.rare_share * len(spans))].tolist()
