"""Error-compensated rounding: each weight's rounding error is made up for by those not yet rounded.

It minimises tr(E Hin E^T Hout), where E is the error, Hin the Gram matrix of the layer's inputs and
Hout that of the loss gradient at its outputs. Without Hout this is GPTQ (Frantar et al., 2022). With
it, errors also pass from one band of rows to the next, after YAQA (Tseng et al., 2025).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from export.hessians import Feedback
from runtime.weights import QuantizedWeight


def compensate(
    matrix: Tensor, start: QuantizedWeight, columns: Feedback, rows: Feedback | None, block: int
) -> tuple[QuantizedWeight, Tensor]:
    """New codes on the scales and zero points of `start`, and the value that each code rounds, feedback included.

    A tile is one band of rows by one block of columns, and depends on the tiles above it and to its
    left. So the tiles of an anti-diagonal are rounded together, which keeps the Python loop short.
    """
    grid, (height, width) = start.grid, matrix.shape
    row_order, band = (rows.order, rows.band) if rows else (torch.arange(height, device=matrix.device), height)
    bands, blocks = -(-height // band), -(-width // block)
    padding = (0, bands * band - height, 0, blocks * block - width)

    def arrange(values: Tensor, fill: float = 0.0) -> Tensor:
        """In rounding order, and transposed so that a column is contiguous."""
        ordered = values[row_order].T
        ordered = ordered.expand(width, -1) if len(ordered) == 1 else ordered[columns.order]
        return F.pad(ordered, padding, value=fill).contiguous()

    def restore(values: Tensor) -> Tensor:
        return values[columns.order.argsort(), :height].T[row_order.argsort()]

    def tiles(values: Tensor) -> Tensor:
        return values.view(blocks, block, bands, band).transpose(1, 2)

    def per_weight(values: Tensor, fill: float = 0.0) -> Tensor:
        return arrange(values.repeat_interleave(grid.group_size, 1) if grid.group_size else values, fill)

    zeros = torch.zeros_like(start.scales) if start.zeros is None else start.zeros.float()
    target, scales, shifts = arrange(matrix), per_weight(start.scales, 1.0), per_weight(zeros)
    across = (F.pad(columns.matrix, padding[2:] * 2) if padding[3] else columns.matrix).T
    down = F.pad(rows.matrix, padding[:2] * 2) if rows else None
    within = torch.stack([across[at : at + block, at : at + block] for at in range(0, len(across), block)])
    # errors: target less result. carried: that, plus the feedback along its row, which is what later bands make up.
    errors, carried, wanted, steps = (torch.zeros_like(target) for _ in range(4))

    for front in range(bands + blocks - 1):
        active = range(max(0, front - blocks + 1), min(bands, front + 1))
        for index in active:
            first, top = (front - index) * block, index * band
            across_tile, down_tile = slice(first, first + block), slice(top, top + band)
            carried[across_tile, down_tile] = across[across_tile, :first] @ errors[:first, down_tile]
            if down is not None:
                wanted[across_tile, down_tile] = carried[across_tile, :top] @ down[:top, down_tile]
        at = front - torch.tensor(active), torch.tensor(active)
        own, left, scale, shift = (tiles(values)[at] for values in (target, carried, scales, shifts))
        low, high = grid.low - shift, grid.high - shift
        goal, mixing = own + left + tiles(wanted)[at], within[at[0]]
        error, step = torch.zeros_like(own), torch.empty_like(own)
        per_column = (values.split(1, 1) for values in (goal, mixing, own, scale, low, high, error, step))
        for goal_j, mixing_j, own_j, scale_j, low_j, high_j, error_j, step_j in zip(*per_column, strict=True):
            torch.clamp(torch.baddbmm(goal_j, mixing_j, error).div_(scale_j).round_(), low_j, high_j, out=step_j)
            torch.addcmul(own_j, step_j, scale_j, value=-1, out=error_j)
        inner = mixing @ error
        tiles(errors)[at], tiles(carried)[at] = error, left + inner + error
        tiles(steps)[at], tiles(wanted)[at] = step + shift, goal + inner

    return QuantizedWeight(grid, restore(steps).char(), start.scales, start.zeros), restore(wanted)
