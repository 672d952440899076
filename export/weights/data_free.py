"""Solves each matrix by itself, with no data."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from export.precision import CPU
from export.solvers import Solver
from export.transforms import Transformed
from export.weights.plan import EMBEDDING, HEAD, LAYER_PROJECTION, LAYER_TABLE, Plan
from export.weights.snapshots import Snapshot, restore, snapshot
from export.workspace.steps import Work
from runtime.model.decoder import Decoder
from runtime.model.layers import Weighted, weighted
from runtime.model.model import fork
from runtime.quantized.bands import bands
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system import collectives
from runtime.system.marks import collective
from runtime.system.progress import track


@collective
def solve_tall(layer: Weighted, matrix: Callable[[slice], Tensor], grid: Grid, solver: Solver) -> Snapshot:
    """The embedding or the head, whose rows `matrix` gives."""
    parts = collectives.parallel_map(lambda span: solver(matrix(span), grid).to(CPU), bands(layer.shape[0]))
    layer.quantize(QuantizedWeight.stacked(parts))
    return snapshot(layer)


@collective
def start(exact: Transformed, plan: Plan, solver: Solver, work: Work) -> Decoder:
    """The decoder that a solution is built in, with its embeddings and its last norm in place."""
    decoder = fork(exact.source)
    table, decoder.norm = decoder.embed_tokens, fork(exact.norm)
    restore(table, work.keep("embedding", partial(solve_tall, table, exact.embedding, plan[EMBEDDING], solver)))
    for name in (LAYER_TABLE, LAYER_PROJECTION) if decoder.layer_inputs else ():
        layer, source = weighted(decoder)[name], weighted(exact.source)[name]
        restore(layer, work.keep(name, partial(solve_tall, layer, source.matrix, plan[name], solver)))
    return decoder


@collective
def solve_data_free(exact: Transformed, plan: Plan, solver: Solver, work: Work) -> Decoder:
    def solve_block(index: int) -> Snapshot:
        layers = weighted(block := exact.block(index))
        solved = collectives.parallel_map(
            lambda name: solver(layers[name].weight, plan[f"layers.{index}.{name}"]).to(CPU), layers
        )
        for layer, weight in zip(layers.values(), solved, strict=True):
            layer.quantize(weight)
        return snapshot(block)

    decoder = start(exact, plan, solver, work)
    for index, block in track(enumerate(decoder.blocks)):
        restore(block, work.keep(f"block-{index}", partial(solve_block, index)))
    solve_head = partial(solve_tall, decoder.lm_head, exact.head, plan[HEAD], solver)
    restore(decoder.lm_head, snapshot(decoder.embed_tokens) if exact.tied else work.keep("head", solve_head))
    return decoder
