"""Quantizes a model block by block, fitting each layer to what the float model computes there.

Two residual streams run side by side: the float model's, and that of the layers quantized so far.
Before a layer is rounded, its weights are moved to cancel part of the gap between the two. Each rank
carries its share of the samples, and rounds its share of the layers.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from backends.ir.bands import bands
from export.precision import batched, fast_layers
from export.recipe.modes import EFFORTS
from export.recipe.options import Recipe
from export.solvers import SOLVERS
from export.solvers.hessians import Feedback, cholesky, damped, factor, moments, pivot_order
from export.solvers.rounding import compensate
from export.transforms import Transformed
from export.weights import data_free
from export.weights.plan import HEAD, Plan, rare_share
from export.weights.snapshots import CPU, Snapshot, restore, snapshot
from export.workspace.steps import Work
from runtime.model.decoder import Decoder, View
from runtime.model.layers import Linear, Weighted, weighted
from runtime.model.model import fork
from runtime.model.products import linear
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import ranks
from runtime.system.progress import track

# A fit to few tokens learns their noise, and the residual stream carries that through every later layer.
STREAM_SHARE = 0.5
RIDGE, ROW_DAMPING, AT_TOKENS = 0.3, 0.2, 16384  # both shrink with the square root of the tokens
BANDS = 24
CHANCE_TOKENS = 512
PROBE_ROWS = 32


@dataclass
class Solution:
    """The tables are by layer."""

    decoder: Decoder
    losses: dict[str, float] = field(default_factory=dict)  # its share of the KL, as the Hessians predict it
    probes: dict[str, Tensor] = field(default_factory=dict)  # a few of its float rows
    wanted: dict[str, Tensor] = field(default_factory=dict)  # the values that its codes round, for distillation


def refitted(matrix: Tensor, fit: Tensor | None) -> Tensor:
    return matrix if fit is None else matrix + linear(matrix, fit)


class Pass:
    """One pass over a model. `gradients` holds each block's output Hessians, if they were measured."""

    def __init__(self, exact: Transformed, plan: Plan, recipe: Recipe, gradients: Work | None) -> None:
        self.exact, self.plan, self.recipe, self.gradients = exact, plan, recipe, gradients
        self.solver, self.effort = SOLVERS[recipe.solver], EFFORTS[recipe.effort]
        self.device = exact.source.device

    @torch.no_grad()
    def run(self, samples: Tensor, work: Work) -> Solution:
        source, count = self.exact.source, self.exact.source.config.n_layers
        self.scarcity = (AT_TOKENS / samples.numel()) ** 0.5
        solution = Solution(decoder := data_free.start(self.exact, self.plan, self.solver, work))
        with fast_layers(self.device):
            views = source.views(samples.shape[1])
        if not work.has("head"):
            if done := next((index for index in range(count, 0, -1) if work.has(f"streams-{index}")), 0):
                theirs, ours = (stream.to(self.device) for stream in work.load(f"streams-{done}"))
            else:
                tokens = ranks.mine(samples).to(self.device)
                theirs, ours = self.exact.rotated(source.embed(tokens)), decoder.embed(tokens)
            for index in track(range(done, count)):
                solved, theirs, ours = self.block(index, theirs, ours, views[index])
                work.save(f"block-{index}", solved)
                work.save(f"streams-{index + 1}", (theirs, ours))
                if work.has(f"streams-{index + 1}"):
                    work.drop(f"streams-{index}")
            work.save("head", self.head(decoder, decoder.norm(ours), self.exact.norm(theirs)))
        restore(decoder.lm_head, work.load("head"))
        for index, block in enumerate(decoder.blocks):
            restore(block, solved := work.load(f"block-{index}"))
            for table in ("losses", "probes", "wanted"):
                getattr(solution, table).update({f"layers.{index}.{name}": x for name, x in solved[table].items()})
        return solution

    def block(self, index: int, theirs: Tensor, ours: Tensor, view: View) -> tuple[Snapshot, Tensor, Tensor]:
        """Takes both streams before the block, and returns both after it."""
        block = fork(exact := self.exact.block(index))
        attention, mlp, entering = block.self_attn, block.mlp, (ours, theirs)
        self.names = {layer: name for name, layer in weighted(block).items()}
        self.grids = {layer: self.plan[f"layers.{index}.{name}"] for layer, name in self.names.items()}
        self.hessians = self.gradients.load(f"hessians-{index}") if self.gradients else {}
        self.losses: dict[str, float] = {}
        self.wanted: dict[Weighted, Tensor] = {}
        # A layer whose output is normalised cannot close the gap, so it aims at the float layer's output instead.
        normalised = self.exact.source.config.family.out_norms

        expected, normed = batched(exact.input_layernorm, theirs), batched(block.input_layernorm, ours)
        self.readers([attention.q_proj, attention.k_proj, attention.v_proj], normed, expected)
        added = batched(exact.self_attn, expected, view)
        theirs = theirs + batched(exact.attention_out_norm, added)
        added = self.writer(
            attention.o_proj, batched(attention.mix, normed, view), added if normalised else theirs - ours
        )
        ours = ours + batched(block.attention_out_norm, added)

        expected = batched(exact.post_attention_layernorm, theirs)
        normed = batched(block.post_attention_layernorm, ours)
        self.readers([mlp.gate_proj, mlp.up_proj], normed, expected)
        added = batched(exact.mlp, expected)
        theirs = theirs + batched(exact.mlp_out_norm, added)
        mixed, gap = batched(mlp.mix, normed), added if normalised else theirs - ours
        probes = {name: x.weight[:: max(1, x.shape[0] // PROBE_ROWS)].clone() for name, x in weighted(exact).items()}
        del exact, expected, normed, added  # the last layer has the largest Hessian, which sets the peak of memory
        ours = ours + batched(block.mlp_out_norm, self.writer(mlp.down_proj, mixed, gap))

        if self.solver.tune:
            inputs = entering[0 if self.recipe.quantized_inputs else 1]
            self.solver.tune(block, self.wanted, inputs, theirs, view, self.recipe)
            ours = batched(block, entering[0], view)
        wanted = {self.names[layer]: matrix for layer, matrix in self.wanted.items() if self.effort.distill}
        return snapshot(block) | {"losses": self.losses, "probes": probes, "wanted": wanted}, theirs, ours

    def readers(self, layers: list[Linear], inputs: Tensor, expected: Tensor) -> None:
        """Layers that read the stream learn to see the float model's inputs in ours."""
        columns, fit = self.statistics(inputs, expected - inputs)
        for layer in layers:
            layer.assign(refitted(layer.weight, fit))
        self.round(layers, columns)

    def writer(self, layer: Linear, inputs: Tensor, gap: Tensor) -> Tensor:
        """A layer that writes to the stream learns to close the gap. Returns its outputs, once quantized."""
        columns, fit = self.statistics(inputs, gap - batched(layer, inputs))
        if fit is not None:
            layer.assign(layer.weight.add(fit.T, alpha=STREAM_SHARE))
            del fit
        self.round([layer], columns)
        return batched(layer, inputs)

    def head(self, decoder: Decoder, inputs: Tensor, expected: Tensor) -> Snapshot:
        """A reader too, but so tall that it is solved in bands of rows. The rarest tokens' bands may get 4 bits."""
        (columns, fit), spans = self.statistics(inputs, expected - inputs), bands(decoder.config.vocab_size)
        grids = [self.plan[HEAD]] * len(spans)
        if share := rare_share(decoder, self.recipe):
            rows = expected.flatten(0, 1)[:: 1 + expected.shape[:2].numel() // CHANCE_TOKENS | 1]
            chances = torch.cat([linear(rows, self.exact.head(span)) for span in spans], 1).softmax(-1).mean(0)
            chances = ranks.total(torch.stack([chances[span].sum() for span in spans]))
            for index in chances.argsort()[: int(share * len(spans))]:
                grids[index] = Grid(4)

        def solve(index: int) -> QuantizedWeight:
            return self.solve(refitted(self.exact.head(spans[index]), fit), grids[index], columns, None)[0].to(CPU)

        whole = QuantizedWeight.stacked(ranks.spread(solve, range(len(spans))))
        decoder.lm_head.quantize(replace(whole, grid=self.plan[HEAD]))
        return snapshot(decoder.lm_head)

    def statistics(self, inputs: Tensor, misses: Tensor) -> tuple[Feedback, Tensor | None]:
        """The factored input Hessian, and the matrix for which `inputs @ fit` best predicts the misses."""
        gram, cross = moments(inputs.flatten(0, 1), misses.flatten(0, 1) if self.effort.refined else None)
        fit = None if cross is None else torch.cholesky_solve(cross.T, cholesky(damped(gram, RIDGE * self.scarcity)))
        del cross, misses
        gram = damped(gram, self.recipe.damping)
        order = pivot_order(gram) if self.recipe.act_order else torch.arange(len(gram), device=gram.device)
        return factor(gram, order), fit

    def round(self, layers: list[Linear], columns: Feedback) -> None:
        keeps = self.solver.tune or self.effort.distill

        def solve(layer: Linear) -> tuple[QuantizedWeight, Tensor | None, float]:
            outputs = self.hessians.get(self.names[layer])
            outputs = None if outputs is None else outputs.to(self.device)
            weight, wanted, loss = self.solve(layer.weight, self.grids[layer], columns, outputs)
            return weight, wanted if keeps else None, loss

        for layer, (weight, wanted, loss) in zip(layers, ranks.spread(solve, layers), strict=True):
            layer.quantize(weight.to(self.device))
            self.losses[self.names[layer]] = loss
            if wanted is not None:
                self.wanted[layer] = wanted.to(self.device)

    def solve(
        self, matrix: Tensor, grid: Grid, columns: Feedback, outputs: Tensor | None
    ) -> tuple[QuantizedWeight, Tensor, float]:
        """The weight, the values that its codes round, and, given the output Hessian, its share of the KL."""
        costs, rows = columns.costs / columns.costs.mean(), None
        weight = self.solver(matrix, grid, costs)
        if not (self.effort.refined or self.solver.compensates):
            return weight, matrix, 0.0
        if outputs is not None and outputs.ndim == 2:
            order = (outputs.diagonal() * weight.scales.mean(1).square()).argsort(descending=True, stable=True)
            hessian = damped(outputs + ROW_DAMPING * self.scarcity * outputs.diagonal().diag(), 0)
            rows = factor(hessian, order, -(-len(matrix) // BANDS))
        weight, wanted = compensate(matrix, weight, columns, rows, self.recipe.block_size)
        if grid.group_size and not self.recipe.static_groups:
            weight, wanted = compensate(matrix, self.solver(wanted, grid, costs), columns, rows, self.recipe.block_size)
        if outputs is None:
            return weight, wanted, 0.0
        error = (wanted - weight.dequantize()).square_()
        return weight, wanted, ((rows.costs if rows else outputs) @ error @ columns.costs).item() / 2
