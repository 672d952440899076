"""Quantizes a model block by block, fitting each layer to what the float model computes there.

Two residual streams run side by side: the float model's, and that of the layers quantized so far.
Before a layer is rounded, its weights are moved to cancel part of the gap between the two.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from backends.bands import bands
from export.hessians import Feedback, cholesky, damped, factor, moments, pivot_order
from export.modes import EFFORTS
from export.plan import EMBEDDING, HEAD, Plan, rare_share
from export.precision import fast_layers
from export.recipe import Recipe
from export.rounding import compensate
from export.solvers import SOLVERS
from runtime.decoder import Block, Decoder, View
from runtime.layers import Linear, weighted
from runtime.model import fork
from runtime.products import linear
from runtime.progress import track
from runtime.weights import Grid, QuantizedWeight

BATCH_TOKENS = 1024
# A fit to few tokens learns their noise, and the residual stream carries that through every later layer.
STREAM_SHARE = 0.5
RIDGE, ROW_DAMPING, AT_TOKENS = 0.3, 0.2, 16384  # both shrink with the square root of the tokens
BANDS = 24
CHANCE_TOKENS = 512


@dataclass
class Solution:
    decoder: Decoder
    losses: dict[str, float] = field(default_factory=dict)  # each layer's share of the KL, as the Hessians predict it
    wanted: dict[str, Tensor] = field(default_factory=dict)  # the values that the codes round, while tuning needs them


def batched(function: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
    with fast_layers(x.device):
        return torch.cat([function(part, *arguments) for part in x.split(max(1, BATCH_TOKENS // x.shape[1]))])


def refitted(matrix: Tensor, fit: Tensor | None) -> Tensor:
    return matrix if fit is None else matrix + linear(matrix, fit)


class Pass:
    """One pass over a model. `hessians` holds the output Hessians of the layers that have one."""

    def __init__(self, reference: Decoder, plan: Plan, recipe: Recipe, hessians: dict[str, Tensor]) -> None:
        self.reference, self.plan, self.recipe, self.hessians = reference, plan, recipe, hessians
        self.solver, self.effort = SOLVERS[recipe.solver], EFFORTS[recipe.effort]
        self.solution = Solution(fork(reference))
        self.names = {layer: name for name, layer in weighted(self.solution.decoder).items()}

    @torch.no_grad()
    def run(self, samples: Tensor) -> Solution:
        reference, decoder = self.reference, self.solution.decoder
        self.scarcity = (AT_TOKENS / samples.numel()) ** 0.5
        tokens = samples.to(reference.norm.weight.device)
        decoder.embed_tokens.quantize(self.solver.solve(reference.embed_tokens.weight, self.plan[EMBEDDING], None))
        theirs, ours = reference.embed(tokens), decoder.embed(tokens)
        with fast_layers(tokens.device):
            views = reference.views(tokens.shape[1])
        for exact, block, view in track(zip(reference.blocks, decoder.blocks, views, strict=True)):
            theirs, ours = self.block(exact, block, theirs, ours, view)
        self.head(decoder.lm_head, decoder.norm(ours), reference.norm(theirs))
        return self.solution

    def block(self, exact: Block, block: Block, theirs: Tensor, ours: Tensor, view: View) -> tuple[Tensor, Tensor]:
        """Takes both streams before the block, and returns both after it."""
        attention, mlp, entering = block.self_attn, block.mlp, (ours, theirs)
        # A layer whose output is normalised cannot close the gap, so it aims at the float layer's output instead.
        normalised = self.reference.config.family.out_norms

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
        added = self.writer(mlp.down_proj, batched(mlp.mix, normed), added if normalised else theirs - ours)
        ours = ours + batched(block.mlp_out_norm, added)

        if self.solver.tune:
            wanted = {layer: self.solution.wanted[self.names[layer]] for layer in weighted(block).values()}
            inputs = entering[0 if self.recipe.quantized_inputs else 1]
            self.solver.tune(block, wanted, inputs, theirs, view, self.recipe)
            ours = batched(block, entering[0], view)
            if not self.effort.distill:
                self.solution.wanted.clear()
        return theirs, ours

    def readers(self, layers: list[Linear], inputs: Tensor, expected: Tensor) -> None:
        """Layers that read the stream learn to see the float model's inputs in ours."""
        columns, fit = self.statistics(inputs, expected - inputs)
        for layer in layers:
            self.round(layer, refitted(layer.weight, fit), columns)

    def head(self, layer: Linear, inputs: Tensor, expected: Tensor) -> None:
        """A reader too, but so tall that it is solved in bands of rows. The rarest tokens' bands may get 4 bits."""
        (columns, fit), spans = self.statistics(inputs, expected - inputs), bands(layer.shape[0])
        grids = [self.plan[HEAD]] * len(spans)
        if share := rare_share(self.solution.decoder, self.recipe):
            rows = expected.flatten(0, 1)
            chances = layer(rows[:: -(-len(rows) // CHANCE_TOKENS)]).softmax(-1).mean(0)
            for index in torch.stack([chances[span].sum() for span in spans]).argsort()[: int(share * len(spans))]:
                grids[index] = Grid(4)
        matrices = (refitted(layer.weight[span], fit) for span in spans)
        parts = [self.solve(HEAD, matrix, grid, columns)[0] for matrix, grid in zip(matrices, grids, strict=True)]
        layer.quantize(replace(QuantizedWeight.stacked(parts), grid=self.plan[HEAD]))

    def writer(self, layer: Linear, inputs: Tensor, gap: Tensor) -> Tensor:
        """A layer that writes to the stream learns to close the gap. Returns its outputs, once quantized."""
        columns, fit = self.statistics(inputs, gap - batched(layer, inputs))
        self.round(layer, layer.weight if fit is None else layer.weight + STREAM_SHARE * fit.T, columns)
        return batched(layer, inputs)

    def statistics(self, inputs: Tensor, misses: Tensor) -> tuple[Feedback, Tensor | None]:
        """The factored input Hessian, and the matrix for which `inputs @ fit` best predicts the misses."""
        gram, cross = moments(inputs.flatten(0, 1), misses.flatten(0, 1) if self.effort.refined else None)
        hessian = damped(gram, self.recipe.damping)
        order = pivot_order(hessian) if self.recipe.act_order else torch.arange(len(gram), device=gram.device)
        fit = None if cross is None else torch.cholesky_solve(cross.T, cholesky(damped(gram, RIDGE * self.scarcity)))
        return factor(hessian, order), fit

    def round(self, layer: Linear, matrix: Tensor, columns: Feedback) -> None:
        name = self.names[layer]
        weight, wanted = self.solve(name, matrix, self.plan[name], columns)
        layer.quantize(weight)
        if self.solver.tune or self.effort.distill:
            self.solution.wanted[name] = wanted

    def solve(self, name: str, matrix: Tensor, grid: Grid, columns: Feedback) -> tuple[QuantizedWeight, Tensor]:
        """The weight, and the values that its codes round."""
        costs, rows, wanted = columns.costs / columns.costs.mean(), None, matrix
        weight = self.solver.solve(matrix, grid, costs)
        if self.effort.refined or self.solver.compensates:
            outputs = self.hessians.get(name)
            if outputs is not None and outputs.ndim == 2:
                order = (outputs.diagonal() * weight.scales.mean(1).square()).argsort(descending=True, stable=True)
                hessian = damped(outputs + ROW_DAMPING * self.scarcity * outputs.diagonal().diag(), 0)
                rows = factor(hessian, order, -(-len(matrix) // BANDS))
            weight, wanted = compensate(matrix, weight, columns, rows, self.recipe.block_size)
            if grid.group_size and not self.recipe.static_groups:
                again = self.solver.solve(wanted, grid, costs)
                weight, wanted = compensate(matrix, again, columns, rows, self.recipe.block_size)
            if outputs is not None:
                error, row_costs = wanted - weight.dequantize(), rows.costs if rows else outputs
                self.solution.losses[name] = (row_costs @ error.square() @ columns.costs).item() / 2
        return weight, wanted
