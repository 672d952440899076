"""Predicts the size of an HTP context, and cuts a model that is too big for one."""

from collections.abc import Mapping
from functools import cache

from backends.ir.blocks import attention_branch
from runtime.model.decoder import Decoder
from runtime.model.layers import Embedding, weighted
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal

CONTEXT_LIMIT = 2**31 * 0.95  # the HTP maps about 2 GiB for one context, and the prediction is not exact
TABLE_BYTES = 16  # what the compiler stores for each output channel of a 16-bit convolution
SCHEDULE_SHARE, SCHEDULE_BYTES = 0.03, 4  # its schedule: per byte of weights, and per head and position


def layer_sizes(decoder: Decoder, grids: Mapping[str, Grid]) -> list[float]:
    """Bytes that each layer adds to a context. The first carries the embedding, and the last the head."""
    heads = [found[1].config.n_heads if found else 0 for found in map(attention_branch, decoder.blocks)]
    sizes = [float(SCHEDULE_BYTES * count * decoder.context) for count in heads]
    for name, layer in weighted(decoder).items():
        rows, columns = layer.shape
        if layer is decoder.embed_tokens:  # looked up as bytes, whatever its grid
            sizes[0] += rows * (columns + 2)
        elif not isinstance(layer, Embedding):  # the CPU looks up a per-layer table
            index = int(name.split(".")[1]) if name.startswith("layers.") else -1 if layer is decoder.lm_head else 0
            sizes[index] += grids[name].size(rows, columns) * (1 + SCHEDULE_SHARE) + TABLE_BYTES * rows
    return sizes


def balanced(sizes: list[float], count: int) -> list[range]:
    """`count` runs of layers, the largest as small as it can be."""

    @cache
    def best(end: int, parts: int) -> tuple[float, list[range]]:
        if parts == 1:
            return sum(sizes[:end]), [range(end)]
        before = {at: best(at, parts - 1) for at in range(parts - 1, end)}
        choices = [(max(size, sum(sizes[at:end])), [*runs, range(at, end)]) for at, (size, runs) in before.items()]
        return min(choices, key=lambda choice: choice[0])

    return best(len(sizes), count)[1]


def choose_shards(sizes: list[float], forced: int | None = None, least: int = 1) -> list[range]:
    """The fewest shards that fit, from `least` up; or the number asked for."""
    if forced and forced > len(sizes):
        raise Refusal(f"--shards may be at most {len(sizes)}, the number of layers.")
    if max(sizes) > CONTEXT_LIMIT:
        raise Refusal(
            f"A layer with the embedding or the head takes {max(sizes) / 2**30:.1f} GiB, and an HTP context holds 2."
        )
    for count in range(forced or min(least, len(sizes)), len(sizes) + 1):
        shards = balanced(sizes, count)
        if max(sum(sizes[layer] for layer in shard) for shard in shards) <= CONTEXT_LIMIT:
            break
    if forced and count > forced:
        raise Refusal(f"This model takes {sum(sizes) / 2**30:.1f} GiB, so it needs --shards {count} or more.")
    return shards
