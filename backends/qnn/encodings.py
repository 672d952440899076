"""What the HTP can store, as data: its weight grids, and the encoding of each kind of tensor."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from backends.qnn.socs import Soc
from runtime.model.decoder import Decoder
from runtime.quantized.taps import Encoding, Role, Tap, taps
from runtime.quantized.weights import Grid, QuantizedWeight, lpbq_parts
from runtime.system.errors import Refusal

Range = tuple[float, float]

BITS = 16
# Other text reaches further than the calibration text did. At 16 bits, this much room costs under one bit.
HEADROOM = 1.5
# The matrix unit rounds its zero-point correction to 256 steps, which offsets each channel unless this divides it.
ZERO_ALIGNMENT = 256
# A hidden position must score this far below any visible one: e^-20 is zero in 16 bits, even summed over 4096.
HIDDEN_BY = 20.0
BLOCK_SIZES = (16, 32, 64, 128)
# A bias and the sum of a row's products share one int32. Each gets half of its range.
BIAS_STEPS = 2**30
OUTPUT_STEPS = 2**23  # from 2^24, a decode step on HTP v69 saturates the row's output


def weight_grid(bits: int, group_size: int | None, soc: Soc) -> Grid:
    """The compiler rejects zero points on weights, and takes groups only as 4-bit LPBQ blocks."""
    if not group_size:
        return Grid(bits)
    if bits != 4:
        raise Refusal("The HTP takes groups only of 4-bit weights. Drop the group size, or use 16a4w.")
    if not soc.has_blocks:
        raise Refusal(f"{soc.model} has no block weights, which take HTP v69. Drop the group size.")
    if group_size not in BLOCK_SIZES:
        raise Refusal(f"The HTP takes blocks of {', '.join(map(str, BLOCK_SIZES))} weights, not of {group_size}.")
    return Grid(bits, group_size, lpbq=True)


def runs(grid: Grid, soc: Soc) -> bool:
    blocks = [Grid(4, size, lpbq=True) for size in BLOCK_SIZES if soc.has_blocks]
    return grid in (Grid(4), Grid(8), *blocks)


def with_room_for(
    weight: QuantizedWeight, bias: torch.Tensor | None, inputs: Encoding, outputs: Encoding
) -> QuantizedWeight:
    """The weight, with each row's step doubled until the HTP's accumulator can work in it.

    The accumulator's step is the input's times the row's, so a row of tiny weights, or of zeros, has a tiny one. The
    bias must take under `BIAS_STEPS` of those, and one step of the output under `OUTPUT_STEPS`. Doubling is exact, and
    keeps LPBQ's multiples.
    """
    steps = lpbq_parts(weight.scales)[0] if weight.grid.lpbq else weight.scales
    least = torch.full_like(steps, outputs.scale / OUTPUT_STEPS, dtype=torch.float64)
    if bias is not None:
        least = least.maximum(bias.to(steps.device).double().abs()[:, None] / BIAS_STEPS)
    share = least / (steps.double() * inputs.scale)
    doublings = torch.frexp(share).exponent.clamp_min(0)
    if not doublings.any():
        return weight
    factors = 2.0 ** doublings.double()
    codes = (weight.codes / factors.float()).round().to(weight.codes.dtype)
    return replace(weight, codes=codes, scales=(weight.scales * factors).float())


def aligned(low: float, high: float) -> Encoding:
    plain = Encoding.covering(low, high, BITS)
    zero = min(max(round(plain.zero / ZERO_ALIGNMENT), 1) * ZERO_ALIGNMENT, plain.top + 1 - ZERO_ALIGNMENT)
    return Encoding(plain.scale, zero, BITS)  # the shift takes a little of the headroom


def choose_encodings(decoder: Decoder, ranges: Mapping[str, Range], cache_bits: int) -> dict[str, Encoding]:
    """An encoding for every tap, from the ranges that calibration saw."""
    found = taps(decoder)

    def roomy(name: str) -> Range:
        low, high = ranges[name]
        if not math.isfinite(high - low):
            raise Refusal(f"{name} overflows float32 on the calibration text. The checkpoint's weights are damaged.")
        return low * HEADROOM, high * HEADROOM

    # A mask is added to scores or logits, and the sum saturates at the bottom of its range. So a
    # floor as deep as the widest range hides a position whatever its cache bytes hold.
    # Each kind has its own floor: one as deep as huge logits need is more than the compiler's softmax takes.
    logits = roomy(next(name for name, tap in found.items() if tap.role is Role.LOGITS))
    scores = [roomy(name) for name, tap in found.items() if tap.role is Role.SCORES]

    def choose(name: str, tap: Tap) -> Encoding:
        match tap.role:
            case Role.CONSTANT:
                return Encoding.covering(*ranges[name], BITS)
            case Role.FRACTION:
                return Encoding(2.0**-BITS, 0, BITS)  # the only encoding that Softmax and Sigmoid write
            case Role.SIGNED_FRACTION:
                return Encoding(2.0 ** (1 - BITS), 2 ** (BITS - 1), BITS)  # likewise for Tanh
            case Role.MASK:
                spans = [logits] if tap in decoder.padding.modules() else scores
                floor = -max(high - low for low, high in spans) - HIDDEN_BY
                return Encoding.covering(floor, 0.0, BITS)  # so the top code, which attends, is exactly 0
            case Role.MASKED_SCORES:
                low, high = roomy(name.removesuffix("masked") + "scores")
                return Encoding.covering(low - HIDDEN_BY, high, BITS)
            case Role.LOGITS:
                return Encoding.covering(logits[0] - HIDDEN_BY, logits[1], BITS)
            case Role.CACHE:  # MatMul's second input must be symmetric
                span = roomy(name) if cache_bits == BITS else ranges[name]
                return Encoding.covering(*span, cache_bits, symmetric=True)
        return aligned(*roomy(name))

    return {name: choose(name, tap) for name, tap in found.items()}
