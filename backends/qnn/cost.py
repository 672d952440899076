"""The memory and the time that the HTP's compiler and emulator take. The constants were fitted to real exports."""

import math

from backends.qnn.shards import CONTEXT_LIMIT
from backends.target import WRITER_PER_FILE_BYTE, LoweringCost
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, weighted

SIDE_BY_SIDE = 500e6  # up to this size, the two files are compiled at once; past it, memory counts for more
COMPILER_LIMIT = 20 * 2**30  # about what the largest context takes with the stock methods alone
STOCK = 2  # methods, for which the seconds below were measured

QNN_LIBRARIES = 350 * 2**20  # bytes, in each process that compiles or emulates
# The compiler's forms of each weight that is multiplied, in each process: whatever the methods, and for each of them.
COMPILER_PER_WEIGHT, METHOD_PER_WEIGHT = 2.5, 1.75
COMPILER_PER_TABLE_WEIGHT = 3  # of each that is only looked up
COMPILER_PER_SCORE = 2  # its schedule, for each attention score of a prefill call
EMULATOR_PER_FILE_BYTE = 4  # its file has the weights once for each method, and it loads a copy
EMULATOR_PER_CACHE_VALUE = 4  # its cache, of up to 16 bits, and the copy that it passes in
COMPILER_SECONDS, EMULATOR_SECONDS = 1.7e-7, 1.5e-7  # for each byte of the file, and for each weight


def multiplied_weights(decoder: Decoder) -> int:
    return sum(math.prod(layer.shape) for layer in weighted(decoder).values() if isinstance(layer, Linear))


def weight_memory(decoder: Decoder, methods: int) -> float:
    """What the compiler holds of all shards' weights."""
    table = COMPILER_PER_TABLE_WEIGHT * math.prod(decoder.embed_tokens.shape)
    return (COMPILER_PER_WEIGHT + METHOD_PER_WEIGHT * methods) * multiplied_weights(decoder) + table


def shards_for_memory(decoder: Decoder, further: int) -> int:
    """The fewest with which further methods do not take compiling past `COMPILER_LIMIT`."""
    return math.ceil(weight_memory(decoder, STOCK + further) / COMPILER_LIMIT) if further else 1


def lowering_cost(
    decoder: Decoder, file: float, prefill: int, shards: int | None, files: int, further: int, verifies: bool
) -> LoweringCost:
    """`file` is the bytes of the weights. A shard is compiled at a time, and a small model's `files` at once.

    The phone's file has `further` methods beyond the stock two, and each of those has a twin while it is verified.
    """
    shards = shards or max(math.ceil(file / CONTEXT_LIMIT), shards_for_memory(decoder, further))
    scores = sum(attention.config.n_heads for attention in decoder.mixers(Attention)) * prefill * decoder.context

    def compiling(methods: int) -> float:
        one_shard = (weight_memory(decoder, methods) + COMPILER_PER_SCORE * scores) / shards
        return QNN_LIBRARIES + max(one_shard, WRITER_PER_FILE_BYTE * file)

    beside = compiling(STOCK) if files > 1 and file < SIDE_BY_SIDE else 0
    emulating = EMULATOR_PER_FILE_BYTE * file + EMULATOR_PER_CACHE_VALUE * decoder.state_size(decoder.context)
    verifying = file * COMPILER_SECONDS + multiplied_weights(decoder) * EMULATOR_SECONDS if verifies else 0
    return LoweringCost(
        compiling_memory=compiling(STOCK + further) + beside,
        running_memory=QNN_LIBRARIES + emulating + (compiling(1) if further else 0),
        seconds=(STOCK + further) / STOCK * (file * COMPILER_SECONDS + verifying),
    )
