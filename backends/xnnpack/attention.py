"""Writes attention as calls of ExecuTorch's LLM kernels, in memory that is linear in the context.

The kernel is either causal over the whole cache, or takes a mask with a row for each query and a column for each key.
So a layer with a sliding window takes its queries in blocks. For each block it copies out the keys and values that
the block can see, and cuts the mask from one small constant.

Shapes are [1, tokens, heads, head size]. An `int` here is the index of one of the method's values.
"""

from dataclasses import dataclass

import numpy as np

from backends import pte
from backends.ir.graph import Op
from backends.xnnpack.delegate import with_tokens
from runtime.engines.pte.text_runner import DRAFT
from runtime.model import masks

WINDOW_BLOCK = 64  # queries that a layer with a window takes at once
NO_DROPOUT, NO_SCALE = 0.0, 1.0  # the queries carry the scale already


def sliced(method: pte.Method, source: int, start: int, end: int, result: int, axis: int = 1) -> int:
    """As in Python, an `end` past the last index stands for the last."""
    arguments = [source, method.scalar(axis), start, end, method.scalar(1), result]
    return method.kernel("aten::slice_copy.Tensor_out", arguments)


def window_mask(window: int) -> np.ndarray:
    """For a whole block of queries, and the keys from `window - 1` before its first to its last."""
    keys = np.arange(window - 1 + WINDOW_BLOCK)
    queries = keys[window - 1 :]
    return np.where(masks.causal(queries, keys) & masks.recent(queries, keys, window), 0, -np.inf).astype(np.float32)


@dataclass(frozen=True)
class LayerCache:
    keys: int
    values: int
    shape: tuple[int, ...]  # of one token's entry
    window: int | None


class AttentionWriter:
    """For one method, which is called with `count` tokens from position `start`."""

    def __init__(self, method: pte.Method, context: int, start: int, count: int) -> None:
        self.method, self.context, self.start, self.count = method, context, start, count
        self.buffers: dict[tuple[str, tuple[int, ...]], int] = {}
        self.whole_block = self.block_size(context)
        self.window_block = self.block_size(WINDOW_BLOCK)

    def block_size(self, most: int) -> int:
        """How many queries to take at once. A few go one by one.

        A batch sums in another order, which 8-bit rounding magnifies, and a draft must give what decoding would.
        """
        method, size = self.method, self.method.scalar(0)
        method.move(method.scalar(most), size)
        with method.when(method.primitive("le", self.count, method.scalar(DRAFT), False)):
            method.move(method.scalar(1), size)
        return size

    def scratch(self, purpose: str, shape: list[int]) -> int:
        """A buffer of at most this shape, in which the layers take turns."""
        key = purpose, tuple(shape)
        if key not in self.buffers:
            self.buffers[key] = self.method.tensor("float32", shape, dynamic=True)
        return self.buffers[key]

    def write(self, op: Op, q: int, keys: int, values: int, result: int) -> None:
        """One layer: extend its cache, and attend to it."""
        method, entry = self.method, op.inputs[1].shape
        window = int(op.params["window"]) if "window" in op.params else None
        whole = with_tokens(entry, self.context)
        cache = LayerCache(method.tensor("float32", whole), method.tensor("float32", whole), entry, window)
        self.put(keys, cache.keys, self.start)
        self.put(values, cache.values, self.start)

        size = self.window_block if window else self.whole_block
        with method.when(method.primitive("le", self.count, size, False)):
            self.attend(q, self.start, cache, result)
        with method.when(method.primitive("gt", self.count, size, False)):
            sliced(method, q, method.scalar(0), self.count, result)  # gives the result its length
            block_shape = with_tokens(op.output.shape, WINDOW_BLOCK if window else 1)
            queries, answers = self.scratch("queries", block_shape), self.scratch("answers", block_shape)
            last_block = method.primitive("floordiv", method.primitive("sub", self.count, method.scalar(1)), size)
            with method.counting(method.primitive("add", last_block, method.scalar(1))) as (index, following):
                first = method.primitive("mul", index, size)
                sliced(method, q, first, method.primitive("mul", following, size), queries)
                self.attend(queries, method.primitive("add", self.start, first), cache, answers)
                self.put(answers, result, first)

    def attend(self, q: int, position: int, cache: LayerCache, result: int) -> None:
        """For queries of which the first is at `position`."""
        method = self.method
        if cache.window is None:
            self.kernel(q, cache.keys, cache.values, position, None, result)
            return
        rows = method.kernel("aten::sym_size.int", [q, method.scalar(1), method.scalar(0)], False)
        end, window = method.primitive("add", position, rows), method.scalar(cache.window)
        with method.when(method.primitive("le", end, window, False)):  # the window hides nothing yet
            self.kernel(q, cache.keys, cache.values, position, None, result)
        with method.when(method.primitive("gt", end, window, False)):
            table = window_mask(cache.window)
            # The mask's first column stands for this position, which may lie before the start of the text.
            oldest = method.primitive("sub", position, method.scalar(cache.window - 1))
            first = method.primitive("sym_max", oldest, method.scalar(0))
            seen = with_tokens(cache.shape, table.shape[1])
            keys = sliced(method, cache.keys, first, end, self.scratch("keys", seen))
            values = sliced(method, cache.values, first, end, self.scratch("values", seen))
            mask_rows, mask = self.scratch("mask rows", list(table.shape)), self.scratch("mask", list(table.shape))
            sliced(method, method.constant(table), method.scalar(0), rows, mask_rows, axis=0)
            sliced(
                method, mask_rows, method.primitive("sub", first, oldest), method.primitive("sub", end, oldest), mask
            )
            self.kernel(q, keys, values, method.primitive("sub", position, first), mask, result)

    def put(self, rows: int, target: int, start: int) -> None:
        self.method.kernel("llama::update_cache.out", [rows, target, start, self.scratch("unused", [1])])

    def kernel(self, q: int, keys: int, values: int, position: int, mask: int | None, result: int) -> None:
        """With no mask, it is causal."""
        scalar, causal = self.method.scalar, mask is None
        settings = [scalar(None) if mask is None else mask, scalar(NO_DROPOUT), scalar(causal), scalar(NO_SCALE)]
        self.method.kernel("llama::custom_sdpa.out", [q, keys, values, position, *settings, result])
