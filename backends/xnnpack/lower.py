"""Writes a `.pte` in which XNNPACK does everything but look up embeddings and keep state."""

from pathlib import Path

import numpy as np

from backends import pte
from backends.ir.blocks import Carried, attention_branch, side_inputs, with_attention_kernel
from backends.ir.builder import Builder
from backends.ir.graph import Graph, Tensor
from backends.ir.trace import without_blocks
from backends.lookup import Table
from backends.runners import text_runner_constants
from backends.xnnpack.delegate import Delegate
from backends.xnnpack.ops import Tokenless, shape_for, token_axis
from backends.xnnpack.parts import FusedAttend, Stem, layer
from backends.xnnpack.recurrent import with_kernel_parts
from backends.xnnpack.state import BLOCK, CACHE, CHUNK, DELAY, END, KERNEL_OPS, StateWriter, reach
from backends.xnnpack.visitors import VISITORS
from runtime.engines.pte.text_runner import DRAFT_TABLE, FORWARD, FORWARD_FROM, REACH
from runtime.model.decoder import Decoder
from runtime.model.layers import Embedding
from runtime.model.model import Model

Stages = list[tuple[Graph, Delegate | None]]  # each part of the graph, and its delegate unless it keeps state

LOGIT_ROWS = 64  # the most that one call of FORWARD_FROM gives


def tables(decoder: Decoder) -> list[Embedding]:
    return [layer for layer in decoder.modules() if isinstance(layer, Embedding)]


def build_graph(decoder: Decoder) -> Graph:
    """From embedded tokens and their positions to logits. Attention adds further inputs."""
    builder = Builder(VISITORS, {})
    graph = builder.graph
    # In this order: what is looked up in each table, then the positions.
    graph.inputs = [Tensor(f"rows {at}", (1, 1, x.shape[1]), plain="float32") for at, x in enumerate(tables(decoder))]
    embedded, *rows = graph.inputs
    graph.inputs.append(Tensor("position", (1,) * 4, plain="float32"))
    ends = without_blocks(decoder)
    x, *parts = builder.add(Stem(decoder), "", Stem.__call__, [embedded, graph.inputs[-1]])
    carried = Carried(decoder, parts, builder.add(ends, "", side_inputs, [*rows, x]) if rows else ())
    for index, block in enumerate(decoder.blocks):
        if found := attention_branch(block):
            name, attention = found
            window = min(attention.config.window or decoder.context, decoder.context)
            block = with_attention_kernel(block, name, FusedAttend(window, decoder.context))
        inputs = [x, *carried.for_block(index, block)]
        x = carried.take(block, builder.add(with_kernel_parts(block), f"layers.{index}.", layer, inputs))
    graph.outputs = builder.add(ends, "", Decoder.logits, [x])
    graph.prune()
    return graph


class ChunkWriter:
    """The steps of one method for one chunk of its tokens, int64 [1, N], from position `start`."""

    def __init__(self, method: pte.Method, context: int, tokens: int, start: int) -> None:
        self.method, self.context = method, context
        self.places: dict[Tensor, int] = {}
        self.free: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        self.state = StateWriter(method, context, start, method.length(tokens))

    def new(self, tensor: Tensor, tokens: int = CHUNK) -> int:
        """Memory for a result. Layers take turns in the same few buffers."""
        spare = self.free.get((tensor.dtype, tensor.shape)) if tokens == CHUNK else None
        place = spare.pop() if spare else self.method.tensor(tensor.dtype, shape_for(tensor, tokens), dynamic=True)
        self.places[tensor] = place
        return place

    def release(self, tensor: Tensor) -> None:
        if not isinstance(tensor, Tokenless):
            self.free.setdefault((tensor.dtype, tensor.shape), []).append(self.places.pop(tensor))

    def number(self, position: Tensor, *others: Tensor) -> None:
        """Fills the graph's inputs that count positions or slots."""
        method, state = self.method, self.state
        numbers = np.arange(self.context + BLOCK, dtype=np.float32)
        method.sliced(method.constant(numbers.reshape(1, -1, 1, 1)), state.start, state.end, self.new(position))
        for tensor in others:
            if tensor.name == END:
                span = state.end, method.primitive("add", state.end, method.scalar(1))
            else:
                span = method.scalar(0), state.slots_in_use(tensor.shape[-1])
            method.sliced(method.constant(numbers.reshape(1, 1, -1)), *span, self.new(tensor), axis=2)

    def keep_state(self, part: Graph) -> None:
        first = part.ops[0]
        inputs = [self.places[tensor] for tensor in first.inputs]
        if first.kind == CACHE:
            views = self.state.extend_caches(part.ops, [self.places[op.inputs[0]] for op in part.ops])
            self.places |= {op.output: view for op, view in zip(part.ops, views, strict=True)}
        elif first.kind == DELAY:
            self.state.delay(part.ops, inputs[0], [self.new(op.output) for op in part.ops])
        else:
            self.state.delta_rule(first, inputs, self.new(first.output))

    def call(self, delegate: Delegate, part: Graph, tokens: int = CHUNK) -> None:
        ports = [*map(self.places.__getitem__, part.inputs), *map(self.method.constant, delegate.loose.values())]
        self.method.delegate("XnnpackBackend", delegate.blob, ports + [self.new(x, tokens) for x in part.outputs])

    def drop_tokens(self, tensors: list[Tensor], skipped: int, most: int) -> None:
        """Leaves at most `most` tokens, once the first `skipped` are gone."""
        method = self.method
        for tensor in tensors:
            if not isinstance(tensor, Tokenless):
                axis = token_axis(tensor)
                first = method.primitive("mul", skipped, method.scalar(tensor.shape[axis]))
                end = method.scalar(CHUNK * tensor.shape[axis])
                method.sliced(self.places[tensor], first, end, self.new(tensor, most), axis)


def write_method(method: pte.Method, context: int, graph: Graph, stages: Stages, looked_up: list[Table]) -> None:
    """FORWARD gives the last token's logits; FORWARD_FROM those of all but as many as it is told.

    The tokens go through in chunks, so memory does not grow with a prompt. The first chunk is the short one, so all
    tokens whose logits are wanted lie in the last. Only they go through the last stage.
    """
    scalar, primitive = method.scalar, method.primitive
    tokens = method.tensor("int64", (1, context), dynamic=True)
    inputs = [tokens, *(method.tensor("int64", (1,)) for _ in range(1 if method.name == FORWARD else 2))]
    count = method.length(tokens)
    start, *told = (method.kernel("aten::_local_scalar_dense", [x, scalar(0)], False) for x in inputs[1:])
    skipped, rows = (told[0], LOGIT_ROWS) if told else (primitive("sub", count, scalar(1)), 1)

    last_use = {tensor: part for part, _ in stages for tensor in part.inputs}
    *earlier, (last, head) = stages
    chunks = primitive("floordiv", primitive("add", count, scalar(CHUNK - 1)), scalar(CHUNK))
    with method.counting(chunks) as following:
        end = primitive("sub", count, primitive("mul", primitive("sub", chunks, following), scalar(CHUNK)))
        first = primitive("sym_max", primitive("sub", end, scalar(CHUNK)), scalar(0))
        chunk = method.sliced(tokens, first, end, method.tensor("int64", (1, CHUNK), dynamic=True))
        writer = ChunkWriter(method, context, chunk, primitive("add", start, first))
        for table, result in zip(looked_up, graph.inputs, strict=False):
            table.look_up(method, chunk, writer.new(result))
        writer.number(*graph.inputs[len(looked_up) :])
        for part, delegate in earlier:
            if delegate:
                writer.call(delegate, part)
            else:
                writer.keep_state(part)
            for tensor in part.inputs:
                if last_use[tensor] is part:
                    writer.release(tensor)
        with method.when(primitive("eq", end, count, False)):
            assert head
            writer.drop_tokens(last.inputs, primitive("sub", skipped, first), rows)
            writer.call(head, last, rows)
    method.finish(inputs, [writer.places[graph.outputs[0]]])


def write_pte(model: Model, graph: Graph, path: Path) -> None:
    file, context = pte.File(), model.decoder.context
    parts = [graph.part(range(stage, stage + 1)) for stage in range(graph.stage + 1)]
    stages = [(part, None if part.ops[0].kind in KERNEL_OPS else Delegate(part, file)) for part in parts]
    looked_up = [Table.of(table.quantized) for table in tables(model.decoder) if table.quantized]
    for name in (FORWARD, FORWARD_FROM):
        write_method(pte.Method(name, file), context, graph, stages, looked_up)
    constants = text_runner_constants(model, context, dynamic=True)
    constants[REACH] = reach(graph, context)
    if model.drafts:
        constants[DRAFT_TABLE] = model.drafts.rows
    file.write(path, constants)
