"""Fletcher's checksum, with which a phone finds a damaged file as fast as it can read one. It is no signature.

The file is padded with zeros to whole little-endian 32-bit words w_1 .. w_n. Modulo 2^64,

    sum = w_1 + w_2 + ... + w_n        sum of sums = n w_1 + (n - 1) w_2 + ... + w_n

and the checksum is those two, in 16 hexadecimal digits each. `runtime/library/files.cpp` computes it too.
"""

from pathlib import Path

import numpy as np

WORD, PIECE = 4, 2**20  # bytes


def checksum(path: Path) -> str:
    total = sum_of_sums = 0
    with path.open("rb") as file:
        while piece := file.read(PIECE):
            sums = np.frombuffer(piece + bytes(-len(piece) % WORD), "<u4").cumsum(dtype=np.uint64)
            sum_of_sums += len(sums) * total + int(sums.sum())
            total += int(sums[-1])
    return f"{total % 2**64:016x}{sum_of_sums % 2**64:016x}"
