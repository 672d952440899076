"""Builds attention from XNNPACK's own ops, one key-value head at a time, over a float16 cache.

ExecuTorch's attention kernel is quick only on a float32 cache, and reads it again for each query head. Here the G query
heads that share a key-value head are the rows of one product, and a head's float32 copy stays in the processor's cache.

Shapes: N new tokens, T slots in use, D head size. A head's queries are [1, N * G, D], and its cache is [1, T, D].
"""

import numpy as np
import torch

from backends.ir.builder import Site, Weight
from backends.ir.graph import Tensor
from backends.xnnpack.ops import Tokenless, joined, op, reshaped, sliced
from backends.xnnpack.state import CACHE, END, SLOTS, between_delegates, ring_size

HIDDEN = 1e30  # times the number of positions by which a slot is out of sight, which leaves room in float32


def further_input(site: Site, name: str, size: int) -> Tensor:
    def build(_: str) -> Tensor:
        site.graph.inputs.append(Tokenless(name, (1, 1, size), plain="float32"))
        return site.graph.inputs[-1]

    return site.constant(f"{name} of {size}", build)


def mask(site: Site, position: Tensor, slots: int, window: int, group: int) -> Tensor:
    """[1, N * G, T]: 0 where a query sees the slot. Layers with the same window share it.

    A ring of R slots holds position p in slot p mod R. So after a call that ends before position E, slot s holds

        p = s + R * floor((E - 1 - s) / R)

    which is negative if nothing has been written there. A query at q sees it if p >= 0, q - p >= 0 and q - p < window.
    """

    def build(_: str) -> Tensor:
        slot, end = further_input(site, SLOTS, slots), further_input(site, END, 1)
        behind = op(site, "Subtract", op(site, "Subtract", end, 0.5), slot)  # the half absorbs float error
        laps = op(site, "Floor", op(site, "Multiply", behind, 1 / slots))
        held = op(site, "Add", slot, op(site, "Multiply", laps, float(slots)))
        queries = op(site, "Add", position, Weight(f"{group} zeros", torch.zeros(group, 1)))
        distance = op(site, "Subtract", reshaped(site, queries, 1, group, 1), held)
        in_window = op(site, "Minimum", op(site, "Subtract", float(window - 1), distance), 0.0)
        return op(site, "Multiply", op(site, "Minimum", op(site, "Minimum", distance, held), in_window), HIDDEN)

    return site.constant(f"mask of {window} for {group}", build)


def cached(site: Site, keys: Tensor, values: Tensor, slots: int) -> list[Tensor]:
    """Takes the new entries [1, N, K, D]. Gives each head's keys, and then each head's values."""
    if known := [op.output for op in site.graph.ops if op.name.startswith(f"{keys.name}.cache.")]:
        return known  # an earlier layer lends them
    _, _, heads, size = keys.shape
    halves = (op(site, "Convert", x, dtype="float16") for x in (keys, values))
    entries = [sliced(site, x, 2, head, 1) for x in halves for head in range(heads)]
    with between_delegates(site.graph):
        caches = [Tokenless(f"{keys.name}.cache.{at}", (1, slots, size), plain="float16") for at in range(2 * heads)]
        return [site.graph.append(CACHE, [x], cache) for x, cache in zip(entries, caches, strict=True)]


def attend(site: Site, q: Tensor, keys: Tensor, values: Tensor, position: Tensor, window: int, context: int) -> Tensor:
    """`q` is [1, N, H, D], and carries the scale. A layer that sees everything has the context as its window."""
    _, _, heads, size = keys.shape
    group, slots = q.shape[2] // heads, ring_size(window, context)
    hiding = mask(site, position, slots, window, group)
    caches, results = cached(site, keys, values, slots), []
    for head in range(heads):
        rows = reshaped(site, sliced(site, q, 2, head * group, group), 1, group, size)
        own_keys = op(site, "Convert", caches[head])
        scores = op(site, "BatchMatrixMultiply", rows, own_keys, shape=hiding.shape, transposes=np.True_)
        weights = op(site, "Softmax", op(site, "Add", scores, hiding))
        mixed = op(site, "BatchMatrixMultiply", weights, op(site, "Convert", caches[heads + head]), shape=rows.shape)
        results.append(reshaped(site, mixed, 1, 1, 1, group * size))
    return reshaped(site, joined(site, results), *q.shape)
