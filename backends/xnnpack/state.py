"""What a method keeps from one call to the next. ExecuTorch's kernels keep it, between the delegates.

A state that has an entry for each token is a ring: position p goes to slot p mod its size. An `int` here is the index
of one of the method's values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np

from backends import pte
from backends.ir.graph import Graph, Op
from runtime.engines.pte.text_runner import cache_name

# The kinds of op that keep state.
CACHE = "Cache"  # takes one head's new keys or values, and gives all that are held
DELAY = "Delay"  # gives its input as it was `back` tokens ago
DELTA_RULE = "DeltaRule"
KERNEL_OPS = (CACHE, DELAY, DELTA_RULE)
SLOTS, END = "slots", "end"  # inputs of the graph: the numbers of a ring's slots in use, and the call's end position

CHUNK = 128  # tokens that go through the layers at once. A ring has this many spare slots, so it can go back that far
# Attention reads whole blocks of slots. Its sums then run in one order whatever the number of new tokens, so a draft
# gives the bits that decoding would.
BLOCK = 64


def ring_size(window: int, context: int) -> int:
    return -(-min(window - 1 + CHUNK, context) // BLOCK) * BLOCK


def reach(graph: Graph, context: int) -> int:
    """How far back the graph's state can go."""
    if any(op.kind == DELTA_RULE for op in graph.ops):
        return 0
    wraps = any(op.kind == DELAY or (op.kind == CACHE and op.output.shape[1] < context) for op in graph.ops)
    return CHUNK if wraps else context


@contextmanager
def between_delegates(graph: Graph) -> Iterator[None]:
    """The ops that are added inside have a stage to themselves."""
    graph.stage += 1
    yield
    graph.stage += 1


class StateWriter:
    """For one chunk of one method: `count` tokens from position `start`."""

    def __init__(self, method: pte.Method, context: int, start: int, count: int) -> None:
        self.method, self.context, self.start, self.count = method, context, start, count
        self.end = method.primitive("add", start, count)
        self.blocks_end = self.whole_blocks(self.end)
        self.opens_block = method.primitive("gt", self.blocks_end, self.whole_blocks(start), False)
        self.last_block = method.primitive("sub", self.blocks_end, method.scalar(BLOCK))
        self.starts_text = method.primitive("eq", start, method.scalar(0), False)
        self.unused = method.tensor("float32", [1], dynamic=True)
        self.slots_in_use, self.new_slots = cache(self.count_slots), cache(self.find_slots)
        self.layers = 0  # with attention, so far

    def whole_blocks(self, position: int) -> int:
        method, block = self.method, self.method.scalar(BLOCK)
        blocks = method.primitive("floordiv", method.primitive("add", position, method.scalar(BLOCK - 1)), block)
        return method.primitive("mul", blocks, block)

    def count_slots(self, size: int) -> int:
        return self.method.primitive("sym_min", self.blocks_end, self.method.scalar(size))

    def find_slots(self, size: int, back: int = 0) -> int:
        """Those of the new tokens, int64 [1, N]. Or those of the tokens that lie `back` before each, [N]."""
        method, ones = self.method, [] if back else [1]
        table = method.constant((np.arange(size + CHUNK) - back).reshape(*ones, -1) % size)
        first = method.primitive("mod", self.start, method.scalar(size))
        end = method.primitive("add", first, self.count)
        return method.sliced(table, first, end, method.tensor("int64", (*ones, CHUNK), dynamic=True), axis=len(ones))

    def put(self, rows: int, target: int, start: int) -> None:
        self.method.kernel("llama::update_cache.out", [rows, target, start, self.unused])

    def put_in_ring(self, rows: int, ring: int, size: int) -> None:
        if size >= self.context:
            self.put(rows, ring, self.start)
        else:
            arguments = [rows, ring, self.method.scalar(0), self.new_slots(size), self.unused]
            self.method.kernel("llama::update_cache_with_indices.out", arguments)

    def extend_caches(self, ops: list[Op], entries: list[int]) -> list[int]:
        """For one attention. Gives a view of the slots in use of each cache."""
        method, (_, size, width) = self.method, ops[0].output.shape
        rings = [method.tensor("float16", (1, size, 1, width)) for _ in ops]
        for index, ring in enumerate(rings):
            method.name_tensor(ring, cache_name(self.layers, index))
        self.layers += 1
        # Memory starts with any bits in it, and a hidden slot's weight of 0 would not cancel a NaN.
        with (
            method.when(self.opens_block),
            method.when(method.primitive("lt", self.last_block, method.scalar(size), False)),
        ):
            zeros = method.constant(np.zeros((1, BLOCK, 1, width), np.float16))
            for ring in rings:
                self.put(zeros, ring, self.last_block)
        for rows, ring in zip(entries, rings, strict=True):
            self.put_in_ring(rows, ring, size)
        sizes = [method.scalar(1), self.slots_in_use(size), method.scalar(width)]
        return [method.resized(method.view(ring, (1, size, width)), sizes) for ring in rings]

    def delay(self, ops: list[Op], rows: int, results: list[int]) -> None:
        """For one convolution, whose ops go from the furthest back to the nearest."""
        method, steps, width = self.method, len(ops), ops[0].output.shape[-1]
        size = steps + CHUNK
        ring = method.tensor("float32", (1, size, 1, width))
        with method.when(self.starts_text):
            self.put(method.constant(np.zeros((1, steps, 1, width), np.float32)), ring, method.scalar(size - steps))
        self.put_in_ring(rows, ring, size)
        for op, result in zip(ops, results, strict=True):
            slots = self.new_slots(size, int(op.params["back"]))
            method.kernel("aten::index_select.out", [ring, method.scalar(1), slots, result])

    def delta_rule(self, op: Op, inputs: list[int], result: int) -> None:
        """The kernel cannot write over the state that it reads, so two buffers take turns."""
        method, (_, heads, _, keys) = self.method, op.inputs[1].shape
        shape = 1, heads, keys, op.output.shape[-1]
        state, following, spare = method.tensor("float32", shape), method.tensor("float32", shape), method.scalar(None)
        with method.when(self.starts_text):
            method.kernel("aten::zeros.out", [method.numbers(list(map(method.scalar, shape))), state])
        method.kernel("llama::gated_delta_rule.out", [*inputs, state, result, following, method.scalar(None)], False)
        for source, target in ((state, spare), (following, state), (spare, following)):
            method.move(source, target)
