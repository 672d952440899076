"""Finds the packed weights in an HTP context, and looks for them in another.

The compiler packs a graph's weights, scales and tables in the same way whether or not methods share them, and starts
each on a multiple of 256 bytes. Only their order changes, and shared ones are stored once. So two contexts are
compared as sets of 256-byte blocks.

A context that shares nothing lists its constants in a table of 32-bit words, as QNN 2.53 writes it:

    MAGIC, the header's rows << 24, the number of extents, -
    then a row for each extent: -, its offset from the table, its length, -      (in units of 64 bytes)
"""

import numpy as np

BLOCK = 256
MAGIC = 0x71C43C9B
UNIT, ROW_WORDS = 64, 4
SLAB = 4096  # blocks hashed at once, which stay in the processor's cache
# A block's hash is the dot product of its words with these, modulo 2^64.
MULTIPLIERS = np.random.default_rng(0).integers(2**64, size=BLOCK // 4, dtype=np.uint64) | np.uint64(1)


def blocks(context: bytes) -> np.ndarray:
    """uint32 [blocks, words], without a copy."""
    return np.frombuffer(context, np.uint32, len(context) // BLOCK * (BLOCK // 4)).reshape(-1, BLOCK // 4)


def hashes(rows: np.ndarray) -> np.ndarray:
    return np.concatenate([rows[at : at + SLAB].astype(np.uint64) @ MULTIPLIERS for at in range(0, len(rows), SLAB)])


def weight_hashes(context: bytes) -> np.ndarray:
    """The hash of each block of constants, in a context that shares none. Empty if it has no such table."""
    rows, found, weights_end = blocks(context), [np.empty(0, np.uint64)], 0
    for table in np.flatnonzero(rows[:, 0] == MAGIC).tolist():
        if table < weights_end:  # a weight that happens to start with those bytes
            continue
        header, *entries = rows[table].reshape(-1, ROW_WORDS).tolist()
        header_rows, extents = header[1] >> 24, header[2]
        for _, offset, length, _ in entries[header_rows - 1 :][:extents]:
            start = table + offset * UNIT // BLOCK
            weights_end = start + length * UNIT // BLOCK
            if start < weights_end <= len(rows):
                found.append(hashes(rows[start:weights_end]))
    return np.concatenate(found)


def count_missing(wanted: np.ndarray, held: np.ndarray) -> int:
    """How many of the `wanted` hashes are not among those `held`, which are sorted."""
    wanted = np.sort(wanted)  # makes the search read memory in order
    nearest = np.searchsorted(held, wanted).clip(max=len(held) - 1)
    return int(np.count_nonzero(held[nearest] != wanted))
