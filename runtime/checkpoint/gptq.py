"""Reads the GPTQ format, as AutoGPTQ, GPTQModel and auto-round write it."""

from typing import Any

import torch
from torch import Tensor

from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.system.errors import Refusal

BITS = (2, 4, 8)
# For each format, what was taken off every zero point before it was stored.
ZERO_OFFSETS = {
    "gptq": 1,
    "gptq_v2": 0,
    "auto_round": 0,
    "auto_round:auto_gptq": 1,
    "auto_round:gptq": 1,  # the older name of auto_round:auto_gptq
    "auto_round:gptqmodel": 0,
}


def unpack(words: Tensor, bits: int) -> Tensor:
    """int32 [rows, n] as signed codes [rows, n * 32 / bits], lowest bits first."""
    fields = (words[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)
    return (fields.flatten(1) - 2 ** (bits - 1)).char()


def packing_format(settings: dict[str, Any]) -> Any:
    return settings.get("packing_format") or settings.get("checkpoint_format") or settings.get("format") or "gptq"


def check_settings(settings: dict[str, Any]) -> None:
    packing = packing_format(settings)
    if packing not in tuple(ZERO_OFFSETS):
        raise Refusal(f"The checkpoint's GPTQ format is {packing!r}; supported: {', '.join(ZERO_OFFSETS)}.")
    if settings.get("bits", 4) not in BITS:
        raise Refusal(f"quantization_config has bits {settings['bits']!r}; supported for GPTQ: 2, 4 and 8.")
    if settings.get("act_bits") not in (None, 16, 32) or settings.get("rotation") or settings.get("adapter"):
        raise Refusal("quantization_config sets act_bits, rotation or adapter, which are not implemented for GPTQ.")


def take_weights(settings: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, QuantizedWeight]:
    """Remove each quantized layer's tensors from `tensors`, and return the layers."""
    zero_offset, weights = ZERO_OFFSETS[packing_format(settings)], {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        packed, zeros, scales = (tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        matrices = all(part.ndim == 2 and part.numel() for part in (packed, zeros, scales))
        if not matrices or len(zeros) != len(scales) or packed.shape[1] != scales.shape[1]:
            raise Refusal(f"The qweight, qzeros and scales of {name} do not have the shapes of the GPTQ format.")
        bits = 32 * zeros.shape[1] // scales.shape[1]  # layers may differ from the config's `bits`
        if bits not in BITS or {packed.dtype, zeros.dtype} != {torch.int32}:
            raise Refusal(f"{name} is not packed as 2, 4 or 8 bits in 32-bit words, which is all that is implemented.")
        ones = sum(1 << shift for shift in range(0, 32, bits))  # added to the whole word, since a zero of 0 borrowed
        zeros = unpack(zeros + ones * zero_offset, bits).T
        groups = tensors.pop(f"{name}.g_idx", None)
        weights[f"{name}.weight"] = QuantizedWeight.imported(
            name, Grid(bits), unpack(packed.T, bits), scales.T, zeros, groups
        )
    return weights
