"""Lets a tall 8-bit matrix keep some bands of its rows at 4 bits. Their codes alone show which."""

from itertools import groupby

from runtime.quantized.weights import Grid, QuantizedWeight

BANDS = 16


def bands(rows: int) -> list[slice]:
    """A matrix's rows, as the parts that may differ in width. Kernels take 32 rows at a time."""
    size = -(-rows // (32 * BANDS)) * 32
    return [slice(start, start + size) for start in range(0, rows, size)]


def by_width(weight: QuantizedWeight) -> list[QuantizedWeight]:
    """The same rows and values, with each run of bands whose codes fit 4 bits stored that way."""
    if weight.codes.is_meta:  # a rehearsal has no codes to read
        return [weight]

    def width(band: slice) -> Grid:
        low, high = weight.codes[band].aminmax()
        return Grid(4) if weight.grid == Grid(8) and low >= Grid(4).low and high <= Grid(4).high else weight.grid

    runs = [(grid, list(run)) for grid, run in groupby(bands(len(weight.codes)), width)]
    spans = [(grid, slice(run[0].start, run[-1].stop)) for grid, run in runs]
    return [QuantizedWeight(grid, weight.codes[span], weight.scales[span]) for grid, span in spans]
