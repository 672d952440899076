"""Lays out weights and tables as QNN constants."""

import numpy as np
import torch

from backends.graph import Quantization, Tensor
from runtime.taps import Encoding
from runtime.weights import Grid, QuantizedWeight, lpbq_parts


def per_tensor(encoding: Encoding) -> Quantization:
    return Quantization(encoding.bits, False, np.array([encoding.scale], np.float32), encoding.zero)


def encoded(name: str, values: torch.Tensor, encoding: Encoding) -> Tensor:
    codes = (encoding.steps(values) + encoding.zero).cpu().numpy().astype(f"uint{encoding.bits}")
    return Tensor(name, codes.shape, per_tensor(encoding), codes)


def filters(name: str, weight: QuantizedWeight) -> Tensor:
    """A 1x1 convolution's [1, 1, in, out]. It is a view, since a copy of every matrix would double the memory."""
    codes, scales, multiples = weight.codes.cpu().contiguous().numpy().T[None, None], weight.scales.cpu(), None
    if weight.grid.lpbq:
        scales, blocks = lpbq_parts(scales)
        multiples = blocks.to(torch.uint8).numpy()
    quantization = Quantization(weight.grid.bits, True, scales.flatten().numpy(), axis=3, multiples=multiples)
    return Tensor(name, codes.shape, quantization, codes)


def columns(weight: QuantizedWeight, indices: torch.Tensor) -> QuantizedWeight:
    """The same values at 8 bits, with codes as large as they go: the HTP rounds its sums to 256 code steps."""
    if weight.grid.bits == 8:
        return QuantizedWeight(weight.grid, weight.codes[:, indices], weight.scales)
    steps, multiples = lpbq_parts(weight.scales)
    codes = weight.grid.grouped(weight.codes) * multiples[..., None]
    return QuantizedWeight(Grid(8), codes.flatten(1)[:, indices].char(), steps)


def integers(name: str, values: torch.Tensor) -> Tensor:
    return Tensor(name, tuple(values.shape), None, values.cpu().int().numpy(), "int32")


def bias(name: str, values: torch.Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """A bias joins the 32-bit accumulator, whose step is the input's times the weight's."""
    assert x.quantization and weight.quantization
    scales = x.quantization.scales * weight.quantization.scales
    limit = np.iinfo(np.int32).max
    codes = (values.cpu().double().numpy() / scales).round().clip(-limit, limit).astype(np.int32)
    return Tensor(name, codes.shape, Quantization(32, True, scales, axis=0), codes)


def row_codes(name: str, weight: QuantizedWeight) -> Tensor:
    codes = weight.codes.cpu().numpy().view(np.uint8) ^ 0x80  # adds 128
    return Tensor(name, codes.shape, per_tensor(Encoding(1.0, 128, 8)), codes)


def row_scales(name: str, weight: QuantizedWeight) -> Tensor:
    """At 16 bits, a row's scale is off by less than half a step of the embedding's 16-bit output."""
    return encoded(name, weight.scales.flatten(), Encoding.covering(0.0, weight.scales.max().item(), 16))
