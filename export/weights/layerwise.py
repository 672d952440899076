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
`layer_fit.py` does this for one block.

Under torchrun each rank carries its share of the samples, so X^T X and X^T M are sums over the ranks.
"""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from export.precision import CPU, batched, fast_layers
from export.recipe.settings import SolverOptions
from export.solvers import SOLVERS
from export.transforms import Transformed
from export.weights import data_free
from export.weights.layer_fit import AT_TOKENS, BlockFit, Both, LayerFitter, Streams, refitted
from export.weights.plan import HEAD, Plan
from export.weights.snapshots import Snapshot, restore, snapshot
from export.workspace.steps import Work
from runtime.model.decoder import Decoder
from runtime.model.layers import weighted
from runtime.model.model import fork
from runtime.model.positions import PositionInputs
from runtime.model.products import linear
from runtime.quantized.bands import NARROW, bands
from runtime.quantized.weights import QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track
from runtime.system.shares import own_share

FREQUENCY_TOKENS = 512  # positions on which the head's rarest tokens are found
RARE_CHANCE = 1 / 3  # the most that those may have together. In a small vocabulary, few tokens are rare
PROBE_ROWS = 32


@dataclass
class Solution:
    """A quantized decoder, and what later stages need to know of each of its layers, by name."""

    decoder: Decoder
    losses: dict[str, float] = field(default_factory=dict)  # its share of the KL, as the Hessians predict it
    probes: dict[str, Tensor] = field(default_factory=dict)  # a few of its float rows, for mixed precision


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
        if self.exact.tied:  # the head is by far the more sensitive of the two, so its rounding serves both
            restore(decoder.embed_tokens, snapshot(decoder.lm_head))
        solution = Solution(decoder)
        for index, block in enumerate(decoder.blocks):
            solved = work.load(f"block-{index}")
            restore(block, solved)
            for table in ("losses", "probes"):
                getattr(solution, table).update({f"layers.{index}.{name}": x for name, x in solved[table].items()})
        return solution

    @collective
    def fit_blocks(self, fitter: LayerFitter, decoder: Decoder, samples: Tensor, work: Work) -> Streams:
        source, count = self.exact.source, len(decoder.layers)
        tokens = own_share(samples).to(source.device)
        with fast_layers(source.device):
            (embedded, exact_inputs), (rounded, inputs) = source.enter(tokens), decoder.enter(tokens)
        caches = list({id(each.shared): each.shared for each in (*exact_inputs, *inputs) if each.shared}.values())
        done = next((index for index in range(count, 0, -1) if work.has(f"streams-{index}")), 0)
        streams = Streams(self.exact.rotated(embedded), rounded)
        del embedded, rounded
        if done:
            exact, quantized, *lent = work.load(f"streams-{done}")
            streams = Streams(exact.to(source.device), quantized.to(source.device))
            for cache, entries in zip(caches, lent, strict=True):
                cache.entries = tuple(x.to(source.device) for x in entries)
        for index in track(range(done, count)):
            solved, streams = self.fit_block(fitter, index, streams, Both(exact_inputs[index], inputs[index]))
            work.save(f"block-{index}", solved)
            work.save(f"streams-{index + 1}", (*streams, *(cache.entries for cache in caches)))
            if work.has(f"streams-{index + 1}"):  # on every rank
                work.drop(f"streams-{index}")
        return streams

    @collective
    def fit_block(
        self, fitter: LayerFitter, index: int, entering: Streams, positions: Both[PositionInputs]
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
        streams = Streams(*map(block.finish, streams))

        if tune := SOLVERS[self.options.name].tune:
            inputs = entering.quantized if self.options.autoround.quantized_inputs else entering.exact
            tune(block, fit.unrounded, inputs, streams.exact, positions.quantized, self.options.autoround)
            streams = Streams(streams.exact, batched(block, entering.quantized, positions.quantized))
        return snapshot(block) | {"losses": fit.losses, "probes": probes}, streams

    @collective
    def fit_head(self, fitter: LayerFitter, decoder: Decoder, streams: Streams) -> Snapshot:
        """A reader too, but so tall that it is solved in bands of rows."""
        inputs, exact_inputs = decoder.norm(streams.quantized), self.exact.norm(streams.exact)
        columns, fit = fitter.regress(inputs, exact_inputs - inputs)
        if self.exact.tied:  # the fit would move the embedding too
            fit = None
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
        logits = self.exact.source.cap(torch.cat([linear(rows, self.exact.head(span)) for span in spans], 1))
        probabilities = logits.softmax(-1).mean(0)
        by_band = collectives.all_reduce(torch.stack([probabilities[span].sum() for span in spans]))
        chances, order = (by_band / by_band.sum()).sort()
        return order[chances.cumsum(0) <= RARE_CHANCE][: int(self.rare_share * len(spans))].tolist()
