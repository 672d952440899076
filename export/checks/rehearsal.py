"""Builds the backend's graphs before any weight is solved, so that a model which cannot be lowered is refused early.

The graphs are built from a stand-in, which has the quantized model's shapes and none of its values. The real lowering
then finds its traces made, but for blocks to which calibration adds a limiter, a side path or a key offset.
"""

from dataclasses import replace

import torch

from backends.target import Target
from export.weights.plan import Plan
from runtime.model import activations
from runtime.model.layers import weighted
from runtime.model.model import Model, fork
from runtime.quantized.taps import Encoding, taps
from runtime.quantized.weights import Grid, QuantizedWeight

ANY_ENCODING = Encoding(1.0, 2**15, 16)


def rehearse(model: Model, grids: Plan, target: Target) -> None:
    """`model` may be float or quantized, and is left as it is."""
    target.require(model.decoder, grids)
    target.build(stand_in(model, grids))


def stand_in(model: Model, grids: Plan) -> Model:
    decoder = fork(model.decoder)
    for name, layer in weighted(decoder).items():
        layer.quantize(empty_weight(grids[name], *layer.shape))
    activations.hide_padding(decoder, len(model.tokenizer))
    activations.set_encodings(decoder, dict.fromkeys(taps(decoder), ANY_ENCODING))
    return replace(model, decoder=decoder)


def empty_weight(grid: Grid, rows: int, columns: int) -> QuantizedWeight:
    groups = columns // (grid.group_size or columns)
    codes = torch.empty(rows, columns, dtype=torch.int8, device="meta")
    return QuantizedWeight(grid, codes, torch.empty(rows, groups, device="meta"))
