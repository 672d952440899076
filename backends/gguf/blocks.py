"""The grids of ggml's tensor types, and the bytes of their blocks. Nothing here rounds a weight.

| type | codes | scales | bytes of a block |
| --- | --- | --- | --- |
| Q4_0 | -8 to 7 | a float16 for 32 weights | the scale, then 16 that each hold codes j and j + 16, plus 8 |
| Q8_0 | -127 to 127 | a float16 for 32 weights | the scale, then the codes |
| Q6_K | -32 to 31 | a byte for 16 weights, times a float16 for 256 | low bits, high bits, the bytes, the float16 |
"""

import torch
from gguf import GGMLQuantizationType as TensorType
from torch import Tensor

from backends.gguf.backend import GROUP
from runtime.quantized.weights import Grid, QuantizedWeight

SUPERBLOCK = 256
Q4_0, Q8_0 = Grid(4, GROUP, signed_scales=True), Grid(8, GROUP, signed_scales=True)
Q6_K = Grid(6, 16, signed_scales=True, superblock=SUPERBLOCK)
TYPES = {Q4_0: TensorType.Q4_0, Q8_0: TensorType.Q8_0, Q6_K: TensorType.Q6_K}


def float16_bytes(values: Tensor) -> Tensor:
    return values.half().contiguous().view(torch.uint8)


def pack(weight: QuantizedWeight) -> Tensor:
    """The matrix as [rows, bytes]."""
    if weight.grid == Q6_K:
        return pack_superblocks(weight)
    codes = weight.grid.grouped(weight.codes)
    if weight.grid == Q4_0:
        first, second = (codes + 8).to(torch.uint8).chunk(2, -1)
        codes = first | second << 4
    return torch.cat([float16_bytes(weight.scales[..., None]), codes.view(torch.uint8)], -1).flatten(1)


def pack_superblocks(weight: QuantizedWeight) -> Tensor:
    """Each half of a superblock is four runs of 32 codes, stored plus 32.

    The low four bits of runs 0 and 2 share bytes, as do those of runs 1 and 3. The high two bits of all four do.
    """
    steps, multiples = weight.grid.superblock_parts(weight.scales)
    runs = (weight.codes + 32).to(torch.uint8).unflatten(1, (-1, 2, 4, 32))  # [rows, superblocks, half, run, code]
    low, high = runs & 15, (runs >> 4).unbind(3)
    low_bytes = low[..., :2, :] | low[..., 2:, :] << 4
    high_bytes = high[0] | high[1] << 2 | high[2] << 4 | high[3] << 6
    parts = low_bytes.flatten(2), high_bytes.flatten(2), multiples.char().view(torch.uint8), float16_bytes(steps)
    return torch.cat(parts, -1).flatten(1)
