"""Lays out weights and tables as QNN constants."""

import numpy as np
import torch

from backends.ir.builder import as_array
from backends.ir.graph import Quantization, Tensor
from runtime.quantized.taps import Encoding
from runtime.quantized.weights import QuantizedWeight, lpbq_parts
from runtime.system.errors import Refusal


def per_tensor(encoding: Encoding) -> Quantization:
    return Quantization(encoding.bits, False, np.array([encoding.scale], np.float32), encoding.zero)


def encoded(name: str, values: torch.Tensor, encoding: Encoding) -> Tensor:
    codes = (encoding.steps(values) + encoding.zero).cpu().numpy().astype(f"uint{encoding.bits}")
    return Tensor(name, codes.shape, per_tensor(encoding), codes)


def filters(name: str, weight: QuantizedWeight) -> Tensor:
    """A 1x1 convolution's [1, 1, in, out]. It is a view, since a copy of every matrix would double the memory."""
    codes, scales, multiples = as_array(weight.codes.contiguous()).T[None, None], weight.scales, None
    if weight.grid.lpbq:
        scales, blocks = lpbq_parts(scales)
        multiples = as_array(blocks.to(torch.uint8))
    quantization = Quantization(weight.grid.bits, True, as_array(scales.flatten()), axis=3, multiples=multiples)
    return Tensor(name, codes.shape, quantization, codes)


def integers(name: str, values: torch.Tensor) -> Tensor:
    return Tensor(name, tuple(values.shape), None, values.cpu().int().numpy(), "int32")


def bias(name: str, values: torch.Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """A bias joins the 32-bit accumulator, whose step is the input's times the weight's."""
    assert x.quantization and weight.quantization
    scales = x.quantization.scales * weight.quantization.scales
    codes = (as_array(values.double()) / scales).round()
    if not (np.abs(codes) <= np.iinfo(np.int32).max).all():
        raise Refusal(f"{name} does not fit the HTP's 32-bit sums. Export the model, which widens its rows' steps.")
    return Tensor(name, codes.shape, Quantization(32, True, scales, axis=0), codes.astype(np.int32))


def row_codes(name: str, weight: QuantizedWeight) -> Tensor:
    codes = as_array(weight.codes.view(torch.uint8) ^ 0x80)  # adds 128
    return Tensor(name, codes.shape, per_tensor(Encoding(1.0, 128, 8)), codes)


def row_scales(name: str, weight: QuantizedWeight, output: Encoding) -> Tensor:
    """The rows' scales at 16 bits. `output` is the encoding of the rows that are looked up.

    With a scale past the output's range, every code but 0 saturates. So such a scale is cut to that range, which
    changes no result, and keeps one huge row from rounding the other rows' scales away.
    """
    scales = torch.tensor(as_array(weight.scales.flatten()))
    largest = min(scales.max().item(), max(-output.low, output.high))
    return encoded(name, scales, Encoding.covering(0.0, largest, 16))
