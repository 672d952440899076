"""Lets a tall 8-bit matrix, the head, keep some bands of its rows at 4 bits."""

from itertools import groupby

from runtime.quantized.weights import Grid, QuantizedWeight

BANDS = 16
KERNEL_ROWS = 32  # kernels take this many rows at a time
NARROW = Grid(4)


def bands(rows: int) -> list[slice]:
    """A matrix's rows, as the parts that may differ in width."""
    size = -(-rows // (KERNEL_ROWS * BANDS)) * KERNEL_ROWS
    return [slice(start, start + size) for start in range(0, rows, size)]


def bands_that_fit(weight: QuantizedWeight) -> tuple[int, ...]:
    """The bands of an 8-bit matrix whose codes are all 4-bit ones."""
    if weight.grid != Grid(8):
        return ()
    extremes = [weight.codes[band].aminmax() for band in bands(len(weight.codes))]
    return tuple(index for index, (low, high) in enumerate(extremes) if low >= NARROW.low and high <= NARROW.high)


def by_width(weight: QuantizedWeight) -> list[QuantizedWeight]:
    """The same rows and values, as one matrix for each run of bands of one width."""
    if not weight.narrow_bands:
        return [weight]
    parts = []
    for narrow, run in groupby(enumerate(bands(len(weight.codes))), lambda band: band[0] in weight.narrow_bands):
        spans = [span for _, span in run]
        rows = slice(spans[0].start, spans[-1].stop)
        parts.append(QuantizedWeight(NARROW if narrow else weight.grid, weight.codes[rows], weight.scales[rows]))
    return parts
