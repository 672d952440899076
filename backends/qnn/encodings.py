"""What the HTP can store, as data: its weight grids, and the encoding of each kind of tensor."""

from collections.abc import Mapping

from runtime.decoder import Decoder
from runtime.taps import Encoding, Role, Tap, taps
from runtime.weights import Grid

Range = tuple[float, float]

BITS = 16
# Other text reaches further than the calibration text did. At 16 bits, this much room costs under one bit.
HEADROOM = 1.5
# A hidden position must score this far below any visible one: e^-20 is zero in 16 bits, even summed over 4096.
HIDDEN_BY = 20.0
BLOCK_SIZES = (16, 32, 64, 128)


def weight_grid(bits: int, group_size: int | None) -> Grid:
    """The compiler rejects zero points on weights, and takes groups only as 4-bit LPBQ blocks."""
    return Grid(bits, group_size, lpbq=True) if group_size and bits == 4 else Grid(bits)


def runs(grid: Grid) -> bool:
    return grid.bits in (4, 8) and grid == weight_grid(grid.bits, grid.group_size)


def choose_encodings(decoder: Decoder, ranges: Mapping[str, Range], cache_bits: int) -> dict[str, Encoding]:
    """An encoding for every tap, from the ranges that calibration saw."""
    found = taps(decoder)

    def roomy(name: str) -> Range:
        return ranges[name][0] * HEADROOM, ranges[name][1] * HEADROOM

    # A mask is added to scores or logits, and the sum saturates at the bottom of its range. So a
    # floor as deep as the widest range hides a position whatever its cache bytes hold.
    logits = roomy("lm_head.out")
    spans = [logits, *(roomy(name) for name, tap in found.items() if tap.role is Role.SCORES)]
    floor = -max(high - low for low, high in spans) - HIDDEN_BY

    def choose(name: str, tap: Tap) -> Encoding:
        match tap.role:
            case Role.CONSTANT:
                return Encoding.covering(*ranges[name], BITS)
            case Role.FRACTION:
                return Encoding(2.0**-BITS, 0, BITS)  # the only encoding that Softmax and Sigmoid write
            case Role.MASK:
                return Encoding.covering(floor, 0.0, BITS)  # so the top code, which attends, is exactly 0
            case Role.MASKED_SCORES:
                low, high = roomy(name.removesuffix("masked") + "scores")
                return Encoding.covering(low - HIDDEN_BY, high, BITS)
            case Role.LOGITS:
                return Encoding.covering(logits[0] - HIDDEN_BY, logits[1], BITS)
            case Role.CACHE:  # MatMul's second input must be symmetric
                span = roomy(name) if cache_bits == BITS else ranges[name]
                return Encoding.covering(*span, cache_bits, symmetric=True)
        return Encoding.covering(*roomy(name), BITS)

    return {name: choose(name, tap) for name, tap in found.items()}
