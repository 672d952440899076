"""Writes a `.pte` in which XNNPACK does everything but the embedding's lookup and attention."""

from pathlib import Path

import numpy as np

from backends import pte
from backends.builder import Builder, layer_views
from backends.graph import Graph, Op, Tensor
from backends.target import text_runner_constants
from backends.trace import replaced, without_blocks
from backends.xnnpack.delegate import Delegate, with_tokens
from backends.xnnpack.parts import FusedAttend, Stem, layer
from backends.xnnpack.visitors import ATTENTION, VISITORS
from runtime.decoder import Decoder
from runtime.forward import DRAFT, FORWARD, FORWARD_FROM
from runtime.model import Model
from runtime.weights import QuantizedWeight

LOGIT_ROWS = 64  # the most that one call of FORWARD_FROM gives


def build_graph(decoder: Decoder) -> Graph:
    """From embedded tokens and their positions to logits."""
    builder = Builder(VISITORS, {})
    inputs = [
        Tensor("embedded", (1, 1, decoder.config.dim), plain="float32"),
        Tensor("position", (1,) * 4, plain="float32"),
    ]
    x, *parts = builder.add(Stem(decoder), "", Stem.__call__, inputs)
    for index, (block, view) in enumerate(zip(decoder.blocks, layer_views(decoder, parts), strict=True)):
        (x,) = builder.add(replaced(block, "self_attn.attend", FusedAttend()), f"layers.{index}.", layer, [x, *view])
    graph = builder.graph
    graph.inputs, graph.outputs = inputs, builder.add(without_blocks(decoder), "", Decoder.logits, [x])
    graph.prune()
    return graph


class Writer:
    """One method. FORWARD gives the last token's logits; FORWARD_FROM those of all but as many as it is told."""

    def __init__(self, method: pte.Method, context: int) -> None:
        self.method, self.context = method, context
        self.places: dict[Tensor, int] = {}
        self.free: dict[tuple[int, ...], list[int]] = {}
        self.tokens = method.tensor("int64", (1, context), dynamic=True)
        self.inputs = [self.tokens]
        self.count = method.kernel("aten::sym_size.int", [self.tokens, method.scalar(1), method.scalar(0)], False)
        self.start = self.number()
        self.skipped = method.scalar(-1) if method.name == FORWARD else self.number()
        # Attention takes a few tokens one by one. A batch sums in another order, which 8-bit rounding magnifies,
        # and a draft must give what decoding would.
        self.stepwise = method.primitive("gt", self.count, method.scalar(1), False)
        with method.when(self.stepwise):
            method.move(method.primitive("le", self.count, method.scalar(DRAFT), False), self.stepwise)
        self.batched = method.primitive("eq", self.stepwise, method.scalar(False), False)

    def number(self) -> int:
        """A further input, int64 [1], as a scalar."""
        self.inputs.append(self.method.tensor("int64", (1,)))
        return self.method.kernel("aten::_local_scalar_dense", [self.inputs[-1], self.method.scalar(0)], False)

    def new(self, tensor: Tensor, rows: int | None = None) -> int:
        """Memory for a result. Layers take turns in the same few buffers."""
        shape = tuple(with_tokens(tensor.shape, rows or self.context))
        spare = self.free.get(shape)
        self.places[tensor] = spare.pop() if spare else self.method.tensor("float32", shape, dynamic=True)
        return self.places[tensor]

    def release(self, tensor: Tensor) -> None:
        self.free.setdefault(tuple(with_tokens(tensor.shape, self.context)), []).append(self.places.pop(tensor))

    def rows(self, source: int, start: int, end: int, result: int, axis: int = 1) -> int:
        scalar = self.method.scalar
        return self.method.kernel("aten::slice_copy.Tensor_out", [source, scalar(axis), start, end, scalar(1), result])

    def embed(self, table: QuantizedWeight, embedded: Tensor, position: Tensor) -> None:
        method, grid, codes = self.method, table.grid, table.codes.cpu().numpy()
        if grid.bits == 4:
            codes = (codes[:, ::2] + 8).view(np.uint8) << 4 | (codes[:, 1::2] + 8).view(np.uint8)
        weight = [method.constant(codes), method.constant(table.scales.cpu().numpy()), method.scalar(None)]
        arguments = [*weight, method.scalar(grid.low), method.scalar(grid.high), self.tokens, self.new(embedded)]
        method.kernel(f"quantized_decomposed::embedding_{'4bit' if grid.bits == 4 else 'byte'}.out", arguments)
        end = method.primitive("add", self.start, self.count)
        slots = method.constant(np.arange(self.context, dtype=np.float32).reshape(1, -1, 1, 1))
        self.rows(slots, self.start, end, self.new(position))

    def attend(self, op: Op) -> None:
        method, (q, keys, values, *masks) = self.method, (self.places[tensor] for tensor in op.inputs)
        caches = [method.tensor("float32", with_tokens(tensor.shape, self.context)) for tensor in op.inputs[1:3]]
        result = self.new(op.output)

        def put(rows: int, target: int, start: int) -> None:
            method.kernel("llama::update_cache.out", [rows, target, start, method.tensor("float32", (1,))])

        def attention(q: int, start: int, masks: list[int], result: int) -> int:
            settings = map(
                method.scalar, (*([] if masks else [None]), 0.0, not masks, 1.0)
            )  # mask, dropout, causal, scale
            return method.kernel("llama::custom_sdpa.out", [q, *caches, start, *masks, *settings, result])

        put(keys, caches[0], self.start)
        put(values, caches[1], self.start)
        with method.when(self.batched):
            attention(q, self.start, masks, result)
        with method.when(self.stepwise):
            self.rows(q, method.scalar(0), self.count, result)  # gives the result its length
            with method.counting(self.count) as (index, following):
                one, answer, *row = (method.tensor("float32", x.shape) for x in (op.output, op.output, *op.inputs[3:]))
                row = [self.rows(mask, index, following, place, 0) for mask, place in zip(masks, row, strict=True)]
                position = method.primitive("add", self.start, index)
                put(attention(self.rows(q, index, following, one), position, row, answer), result, index)

    def drop_rows(self, tensors: list[Tensor]) -> int:
        """After the last attention, only the tokens whose logits are wanted go on. Returns how many they may be."""
        rows = 1 if self.method.name == FORWARD else min(LOGIT_ROWS, self.context)
        for tensor in tensors:
            self.rows(self.places[tensor], self.skipped, self.count, self.new(tensor, rows))
        return rows


def write_pte(model: Model, graph: Graph, path: Path) -> None:
    file, table = pte.File(), model.decoder.embed_tokens.quantized
    assert table
    parts = [graph.part(range(stage, stage + 1)) for stage in range(graph.stage + 1)]
    delegates = [None if part.ops[0].kind == ATTENTION else Delegate(part) for part in parts]
    last_use = {tensor: part for part in parts for tensor in part.inputs}
    for name in (FORWARD, FORWARD_FROM):
        method = pte.Method(name, file)
        writer = Writer(method, model.decoder.context)
        writer.embed(table, *graph.inputs)
        for part, delegate in zip(parts, delegates, strict=True):
            rows = writer.drop_rows(part.inputs) if part is parts[-1] else None
            if delegate is None:
                writer.attend(part.ops[0])
            else:
                ports = [*map(writer.places.__getitem__, part.inputs), *map(method.constant, delegate.loose.values())]
                method.delegate("XnnpackBackend", delegate.blob, ports + [writer.new(x, rows) for x in part.outputs])
            for tensor in part.inputs:
                if last_use[tensor] is part:
                    writer.release(tensor)
        method.finish(writer.inputs, [writer.places[graph.outputs[0]]])
    file.write(path, text_runner_constants(model, dynamic=True))
