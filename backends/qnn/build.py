"""Walks the traced parts over a quantized decoder, to build the methods that a stock runner calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

from backends.ir.blocks import Carried, attention_branch, side_inputs
from backends.ir.builder import Builder
from backends.ir.graph import Graph, Op, Tensor
from backends.ir.trace import replaced, without_blocks
from backends.qnn import inplace
from backends.qnn.contract import COUNT, LOOKED_UP
from backends.qnn.float16 import FLOAT, with_float16
from backends.qnn.heads import HEAD_VISITORS, ByHead, Heads
from backends.qnn.methods import Methods
from backends.qnn.parts import layer, stem
from backends.qnn.recurrent import RECURRENT_VISITORS, with_htp_parts
from backends.qnn.socs import Soc
from backends.qnn.visitors import VISITORS, leading, padded
from runtime.model.block import Block
from runtime.model.decoder import Decoder
from runtime.quantized.taps import taps
from runtime.system.errors import Refusal

# For these HTP generations, QNN 2.53 gets a MatMul wrong unless this number divides its rows.
MATMUL_ROWS = {69: 8}


def finish(graph: Graph, inputs: list[Tensor], outputs: list[Tensor]) -> Graph:
    graph.inputs, graph.outputs = inputs, outputs
    graph.prune()
    for op in reversed(graph.ops):  # a tap after ops that only move data also names the encoding before it
        for tensor in op.inputs if op.kind in ("Reshape", "Concat", "StridedSlice") else ():
            tensor.quantization = tensor.quantization or op.output.quantization
        if op.output.quantization is None and op.output.plain is None:
            raise Refusal(f"{op.name} ({op.kind}) has no tap, so its encoding is unknown.")
    return graph


def takes_window_mask(decoder: Decoder) -> bool:
    """A window that covers the context hides nothing. The stock runner passes one to Gemma all the same."""
    config = decoder.config
    return config.window is not None and (config.window < decoder.context or config.family.out_norms)


def suits_stock_runner(decoder: Decoder) -> bool:
    """Qualcomm's runner keeps no state but caches, all of one shape, and one for each attention."""
    shapes = {(each.config.n_kv_heads, each.config.head_dim) for each in decoder.cache_owners}
    return len(shapes) == 1 and not (decoder.recurrent_parts or decoder.config.shares_caches or decoder.layer_inputs)


@dataclass
class StatePorts:
    """A method's inputs or outputs that hold state, in the order of the layers."""

    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    recurrent: list[Tensor] = field(default_factory=list)

    def add(self, cache: Sequence[Tensor], recurrent: Sequence[Tensor]) -> None:
        self.keys += cache[:1]
        self.values += cache[1:]
        self.recurrent += recurrent


def past_of(block: Block, index: int, length: int) -> tuple[list[Tensor], list[Tensor]]:
    """The inputs for a block's cache of that many tokens, and for its recurrent parts."""
    cache, found = [], attention_branch(block)
    if found and not found[1].config.borrows:
        heads, dim = found[1].config.n_kv_heads, found[1].config.head_dim
        cache = [Tensor(f"keys_{index}", (1, heads, dim, length)), Tensor(f"values_{index}", (1, heads, length, dim))]
    parts = (part for _, part in block.recurrent_parts)
    return cache, [Tensor(f"{x.name}_{index}", (1, *x.shape), plain=None if taps(x) else FLOAT) for x in parts]


def concat_graph(decoder: Decoder, count: int, context: int, constants: dict[str, Tensor]) -> Graph:
    """A method with the contract of Qualcomm's runner, for `count` new tokens."""
    builder, ends = Builder(with_float16(HEAD_VISITORS | RECURRENT_VISITORS), constants), without_blocks(decoder)
    tokens, positions = (Tensor(name, (1, count), plain="int32") for name in ("tokens", "positions"))
    masks = ["mask", "window_mask"] if takes_window_mask(decoder) else ["mask"]
    request = [tokens, *(Tensor(name, (1, 1, count, context)) for name in masks), positions]
    real = [Tensor(COUNT, (1,), plain="int32")] if decoder.recurrent_parts else []
    builder.graph.inputs = [tokens, *real]  # those that float16 parts read. `finish` lists all

    x, *parts = builder.add(ends, "", stem, request)
    layer_inputs: list[Tensor] = []
    if decoder.layer_inputs:
        rows = Tensor(LOOKED_UP, (1, count, decoder.layer_inputs.table.shape[1]), plain="float32")
        layer_inputs = builder.add(ends, "", side_inputs, [rows, x])
    carried, past, new = Carried(decoder, parts, layer_inputs), StatePorts(), StatePorts()
    for index, block in enumerate(decoder.blocks):
        builder.graph.stage = index
        cache, recurrent = past_of(block, index, context - count)
        inputs = [x, *cache, *(real if recurrent else []), *recurrent, *carried.for_block(index, block)]
        if found := attention_branch(block):
            block = replaced(block, found[0], ByHead(found[1]))
        results = iter(builder.add(with_htp_parts(block, count), f"layers.{index}.", layer, inputs))
        past.add(cache, recurrent)
        new.add([cast(Heads, next(results)).stacked(builder.graph) for _ in cache], [next(results) for _ in recurrent])
        x = carried.take(block, list(results))
    logits = builder.add(ends, "", Decoder.logits, [x])
    inputs = [*request, *past.keys, *past.values, *real, *past.recurrent]
    return finish(builder.graph, inputs, [*logits, *new.keys, *new.values, *new.recurrent])


def inplace_graph(decoder: Decoder, context: int, constants: dict[str, Tensor]) -> Graph:
    """The method of `TextLLMRunner`, for one token."""
    builder, ends = Builder(VISITORS, constants), without_blocks(decoder)
    inplace.add_mask_tables(ends, context)
    request = [Tensor("tokens", (1, 1), plain="int64"), Tensor("start", (1,), plain="int64")]
    x, *parts, position = builder.add(ends, "", inplace.own_stem, request)
    carried = Carried(decoder, parts)
    for index, block in enumerate(decoder.blocks):
        builder.graph.stage, inputs = index, carried.for_block(index, block)
        if found := attention_branch(block):
            block = replaced(block, "cache", inplace.InPlaceCache(found[1].config, context))
        x = carried.take(block, builder.add(block, f"layers.{index}.", inplace.own_layer, [x, position, *inputs]))
    (codes,) = builder.add(ends, "", Decoder.logits, [x])
    return finish(builder.graph, request, [builder.graph.add("Dequantize", "logits", [codes], codes.shape, "float32")])


def with_padded_matmuls(graph: Graph, multiple: int) -> Graph:
    """Each MatMul's first input gets more rows, up to a multiple of this, and their results are cut off again."""
    rewritten = replace(graph, ops=[])
    for op in graph.ops:
        missing = -op.output.shape[-2] % multiple if op.kind == "MatMul" and op.output.quantization else 0
        if not missing:
            rewritten.ops.append(op)
            continue
        rewritten.stage = op.stage
        (left, right), result = op.inputs, op.output
        taller = padded(rewritten, f"{op.name}.taller", left, -2, missing)
        shape = (*taller.shape[:-1], result.shape[-1])
        product = rewritten.add("MatMul", f"{op.name}.all", [taller, right], shape, result.quantization)
        rewritten.ops.append(Op("StridedSlice", [product], result, {"ranges": leading(result.shape)}, op.stage))
    return rewritten


def for_chip(program: Methods, soc: Soc) -> Methods:
    """The program in a form that this chip computes rightly. For most, that is the form it has."""
    multiple = MATMUL_ROWS.get(soc.htp, 1)
    graphs = {method: with_padded_matmuls(graph, multiple) for method, graph in program.graphs.items()}
    return replace(program, graphs=graphs)
