"""Finds the codes in float weights that already lie on a grid, as after quantization-aware training.

Rotating such weights, or solving them again, would throw that training away. A group's largest weight is k steps, for
some k from 1 to 8. So each k is tried, and the group lies on a grid if one of them makes every weight a whole number
of steps, to within the rounding of the type that it is stored in.
"""

from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor

from runtime.model.layers import SLAB, Weighted, slabs, weighted
from runtime.model.model import Model, fork
from runtime.quantized.weights import SMALLEST_SCALE, Grid, QuantizedWeight

GROUP_SIZES = (None, 256, 128, 64, 32, 16)  # the coarsest that fits is taken
PROBE_ROWS = 4  # of each matrix, which rule out most sizes at once
ROUNDING = 2**-7  # twice that of bfloat16, since the step comes from a rounded weight too
CODES = Grid(4)


def codes_on(matrix: Tensor, grid: Grid) -> QuantizedWeight | None:
    groups = grid.grouped(matrix.float())
    peaks = groups.abs().amax(-1, keepdim=True).clamp_min(SMALLEST_SCALE)
    codes, found = torch.zeros_like(groups), torch.zeros_like(peaks, dtype=torch.bool)
    for largest in range(-grid.low, 0, -1):
        steps = groups * (largest / peaks)
        whole = steps.round()
        fits = (((steps - whole).abs() <= ROUNDING * whole.abs()) & (whole <= grid.high)).all(-1, keepdim=True)
        codes, found = torch.where(fits & ~found, whole, codes), found | fits
    if not found.all():
        return None
    scales = (groups * codes).sum(-1) / codes.square().sum(-1).clamp_min(1)  # by least squares
    return QuantizedWeight(grid, codes.flatten(1).char(), scales.clamp_min(SMALLEST_SCALE))


def trained_weight(layer: Weighted) -> QuantizedWeight | None:
    for size in GROUP_SIZES:
        grid = replace(CODES, group_size=size)
        if layer.shape[1] % (size or 1) or not codes_on(layer.weight[:PROBE_ROWS], grid):
            continue
        spans = slabs(layer.shape, SLAB["cpu"])
        parts = list(takewhile(bool, (codes_on(layer.weight[rows], grid) for rows in spans)))
        if len(parts) == len(spans):
            return QuantizedWeight.stacked([part for part in parts if part])
    return None


def with_trained_codes(model: Model) -> Model | None:
    """A quantized copy of a float model, if every matrix of its blocks that would get 4 bits lies on such a grid."""
    delicate, found = model.decoder.delicate_layers, {}
    for name, layer in weighted(model.decoder).items():
        is_needed = name.startswith("layers.") and layer not in delicate
        if weight := trained_weight(layer):
            found[name] = weight
        elif is_needed:
            return None
    decoder = fork(model.decoder)
    for name, layer in weighted(decoder).items():
        if name in found:
            layer.quantize(found[name])
    return replace(model, decoder=decoder)
