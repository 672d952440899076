"""Writes a `.pte` in which XNNPACK does everything but the embedding's lookup and attention."""

from pathlib import Path

import numpy as np

from backends import pte
from backends.ir.blocks import attention_branch, positions_by_block, with_attention_kernel
from backends.ir.builder import Builder, as_array
from backends.ir.graph import Graph, Op, Tensor
from backends.ir.trace import without_blocks
from backends.runners import text_runner_constants
from backends.xnnpack.attention import AttentionWriter, sliced
from backends.xnnpack.delegate import Delegate, with_tokens
from backends.xnnpack.parts import FusedAttend, Stem, layer
from backends.xnnpack.visitors import ATTENTION, VISITORS, nibbles
from runtime.engines.pte.text_runner import FORWARD, FORWARD_FROM
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.weights import QuantizedWeight

LOGIT_ROWS = 64  # the most that one call of FORWARD_FROM gives


def build_graph(decoder: Decoder) -> Graph:
    """From embedded tokens and their positions to logits."""
    config, builder = decoder.config, Builder(VISITORS, {})
    inputs = [
        Tensor("embedded", (1, 1, config.dim), plain="float32"),
        Tensor("position", (1,) * 4, plain="float32"),
    ]
    x, *parts = builder.add(Stem(decoder), "", Stem.__call__, inputs)
    for index, (block, positions) in enumerate(zip(decoder.blocks, positions_by_block(decoder, parts), strict=True)):
        if found := attention_branch(block):
            name, attention = found
            window = attention.config.window
            hides = window is not None and window < decoder.context
            block = with_attention_kernel(block, name, FusedAttend(window if hides else None))
        (x,) = builder.add(block, f"layers.{index}.", layer, [x, *positions])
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
        self.attention = AttentionWriter(method, context, self.start, self.count)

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

    def embed(self, table: QuantizedWeight, embedded: Tensor, position: Tensor) -> None:
        method, grid, codes, kernel = self.method, table.grid, table.codes, "embedding_byte"
        if grid.bits == 4 and codes.shape[1] % 2 == 0:  # with an odd width, each code keeps a byte
            codes, kernel = nibbles(codes[:, ::2], codes[:, 1::2]), "embedding_4bit"
        weight = [method.constant(as_array(codes)), method.constant(as_array(table.scales)), method.scalar(None)]
        arguments = [*weight, method.scalar(grid.low), method.scalar(grid.high), self.tokens, self.new(embedded)]
        method.kernel(f"quantized_decomposed::{kernel}.out", arguments)
        end = method.primitive("add", self.start, self.count)
        slots = method.constant(np.arange(self.context, dtype=np.float32).reshape(1, -1, 1, 1))
        sliced(method, slots, self.start, end, self.new(position))

    def attend(self, op: Op) -> None:
        q, keys, values = (self.places[tensor] for tensor in op.inputs)
        self.attention.write(op, q, keys, values, self.new(op.output))

    def drop_rows(self, tensors: list[Tensor]) -> int:
        """After the last attention, only the tokens whose logits are wanted go on. Returns how many they may be."""
        rows = 1 if self.method.name == FORWARD else min(LOGIT_ROWS, self.context)
        for tensor in tensors:
            sliced(self.method, self.places[tensor], self.skipped, self.count, self.new(tensor, rows))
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
    file.write(path, text_runner_constants(model, model.decoder.context, dynamic=True))
