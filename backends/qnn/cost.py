"""The memory and the time that the HTP's compiler and emulator take. The constants were fitted to real exports."""

import math

from backends.qnn.shards import CONTEXT_LIMIT
from backends.target import WRITER_PER_FILE_BYTE, LoweringCost
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, weighted

SIDE_BY_SIDE = 500e6  # up to this size, the two files are compiled at once; past it, memory counts for more

QNN_LIBRARIES = 350 * 2**20  # bytes, in each process that compiles or emulates
COMPILER_PER_WEIGHT = 6  # the compiler's forms of each weight that is multiplied, in each process
COMPILER_PER_TABLE_WEIGHT = 3  # of each that is only looked up
COMPILER_PER_METHOD_BYTE = 2  # a further method's own copies of the packed weights, until they are shared
COMPILER_PER_SCORE = 2  # its schedule, for each attention score of a prefill call
EMULATOR_PER_FILE_BYTE = 4  # its file has the weights once for each method, and it loads a copy
EMULATOR_PER_CACHE_VALUE = 4  # its cache, of up to 16 bits, and the copy that it passes in
COMPILER_SECONDS, EMULATOR_SECONDS = 1.7e-7, 1.5e-7  # for each byte of the file, and for each weight


def lowering_cost(
    decoder: Decoder, file: float, prefill: int, shards: int | None, files: int, further: int, verifies: bool
) -> LoweringCost:
    """`file` is the bytes of the weights. A shard is compiled at a time, and a small model's `files` at once.

    The phone's file has `further` methods beyond the stock two, and each of those has a twin while it is verified.
    """
    shards = shards or math.ceil(file / CONTEXT_LIMIT)
    scores = sum(attention.config.n_heads for attention in decoder.mixers(Attention)) * prefill * decoder.context
    multiplied = sum(math.prod(layer.shape) for layer in weighted(decoder).values() if isinstance(layer, Linear))
    weights = COMPILER_PER_WEIGHT * multiplied + COMPILER_PER_TABLE_WEIGHT * math.prod(decoder.embed_tokens.shape)
    compiling = (weights + COMPILER_PER_SCORE * scores + further * COMPILER_PER_METHOD_BYTE * file) / shards
    processes = files if file < SIDE_BY_SIDE else 1
    cache = EMULATOR_PER_CACHE_VALUE * decoder.state_size(decoder.context)
    methods = 1 + further / 2  # as a multiple of the stock two
    verifying = methods * (file * COMPILER_SECONDS + multiplied * EMULATOR_SECONDS) if verifies else 0
    return LoweringCost(
        compiling_memory=processes * (QNN_LIBRARIES + max(compiling, WRITER_PER_FILE_BYTE * file)),
        running_memory=QNN_LIBRARIES + EMULATOR_PER_FILE_BYTE * file * min(methods, 1.5) + cache,
        seconds=methods * file * COMPILER_SECONDS + verifying,
    )
