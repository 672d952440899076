"""Error-compensated rounding: each weight's rounding error is made up for by the weights not yet rounded.

Objective. With the scales fixed, choose the codes that minimise

    loss = tr(H_out E H_in E^T),    E = W - Q.

    W      [out, in]   the float weight
    Q      [out, in]   the quantized weight: (code - zero point) * scale
    H_in   [in, in]    the mean of x x^T over the layer's inputs x: which errors show in the layer's outputs
    H_out  [out, out]  the mean of g g^T over the gradients g of the model's loss at those outputs (their Fisher
                       information): which errors in the outputs change the model's predictions

To second order, half of this loss is the KL that the layer adds, if x and g are taken to be independent.

Method. `export.solvers.hessians` factors both Hessians, with U and V strictly upper triangular:

    H_in = (I + U) D (I + U)^T,    H_out = (I + V) C (I + V)^T.

Put those into the loss, and it becomes tr(C R D R^T), for the residual R = (I + V)^T E (I + U). As C and D are
diagonal, that is the sum of C[i, i] * D[k, k] * R[i, k]^2, so each entry of R should be small. Written out,

    R = T - Q,    where the target    T = W + E U + V^T (E + E U).
                                              |     |
                                              |     the row feedback, from the rows above
                                              the column feedback, from the columns to the left in the same row

Since U and V are strictly triangular, T[i, k] needs only errors above and to the left of [i, k]. So we go from the top
left, and round each Q[i, k] to the grid point nearest T[i, k]. Then R holds plain rounding errors, of at most half a
step unless clipped, and they are weighed by the pivots C and D. Rounding W itself would leave errors of the same size
weighed by the Hessians' diagonals, which are far larger wherever channels are correlated.

Speed. Rows are rounded a band at a time: V is zero within a band, whose rows therefore do not help each other, and C is
only block diagonal. Columns are taken a block at a time, so that most feedback arrives by one matrix product; that does
not change the result. One band by one block is a tile. A tile needs the tiles above it and to its left, so all tiles of
an anti-diagonal, a wavefront, are rounded together. The numbers are the wavefronts:

              blocks
            0  1  2  3
    bands   1  2  3  4
            2  3  4  5

Papers. With H_out = I, V is zero and this is GPTQ (Frantar et al., 2022), in the LDL form of QuIP (Chee et al., 2023).
The two-sided form is that of YAQA (Tseng et al., "Model-Preserving Adaptive Rounding", 2025).
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from export.solvers.hessians import Feedback
from runtime.quantized.weights import QuantizedWeight


@dataclass(frozen=True)
class Tiling:
    """The layout that rounding works in: in rounding order, padded to whole tiles, and transposed to [in, out].

    Transposed, a column of the weight is contiguous. The formulas turn with it: E U is computed as U^T E^T.
    """

    row_order: Tensor
    column_order: Tensor
    band: int  # rows in a tile
    block: int  # columns in a tile

    @property
    def bands(self) -> int:
        return math.ceil(len(self.row_order) / self.band)

    @property
    def blocks(self) -> int:
        return math.ceil(len(self.column_order) / self.block)

    def arrange(self, values: Tensor, fill: float = 0.0) -> Tensor:
        """From [out, in], or from [out, 1] for values that a whole row shares."""
        height, width = len(self.row_order), len(self.column_order)
        ordered = values[self.row_order].T
        ordered = ordered.expand(width, -1) if len(ordered) == 1 else ordered[self.column_order]
        padding = 0, self.bands * self.band - height, 0, self.blocks * self.block - width
        return F.pad(ordered, padding, value=fill).contiguous()

    def restore(self, values: Tensor) -> Tensor:
        """Back to [out, in]."""
        return values[self.column_order.argsort(), : len(self.row_order)].T[self.row_order.argsort()]

    def tiles(self, values: Tensor) -> Tensor:
        """A view of arranged values as [blocks, bands, block, band]."""
        return values.view(self.blocks, self.block, self.bands, self.band).transpose(1, 2)

    def wavefronts(self) -> list[list[tuple[int, int]]]:
        """For each anti-diagonal, the block index and the band index of its tiles."""
        return [
            [(front - band, band) for band in range(self.bands) if 0 <= front - band < self.blocks]
            for front in range(self.bands + self.blocks - 1)
        ]


def padded(square: Tensor, size: int) -> Tensor:
    """With zeros, so that the padding of the tiles neither gives nor takes feedback."""
    extra = size - len(square)
    return F.pad(square, (0, extra, 0, extra)) if extra else square


def round_tiles(
    weight: Tensor, target: Tensor, u_within: Tensor, scale: Tensor, low: Tensor, high: Tensor
) -> tuple[Tensor, Tensor]:
    """Rounds a batch of tiles [tiles, block, band], column by column. Returns the codes less their zero points, and E.

    `target` holds the feedback from other tiles. That from a tile's own columns is added here, through `u_within`
    [tiles, block, block], its part of U^T. `low` and `high` bound the codes less their zero points.
    """
    steps, error = torch.empty_like(weight), torch.zeros_like(weight)
    by_column = (values.split(1, dim=1) for values in (weight, target, u_within, scale, low, high, steps, error))
    for weight_k, target_k, u_k, scale_k, low_k, high_k, steps_k, error_k in zip(*by_column, strict=True):
        whole_target = torch.baddbmm(target_k, u_k, error)  # target + U^T E
        torch.clamp(whole_target.div_(scale_k).round_(), low_k, high_k, out=steps_k)
        torch.addcmul(weight_k, steps_k, scale_k, value=-1, out=error_k)  # weight - steps * scale
    return steps, error


def compensate(
    matrix: Tensor, start: QuantizedWeight, columns: Feedback, rows: Feedback | None, block: int
) -> tuple[QuantizedWeight, Tensor]:
    """Q, with new codes on the scales and zero points of `start`, and the targets T that those codes round.

    `matrix` is W. `columns` holds the factors of H_in, and `rows` those of H_out, if that is known.
    """
    grid = start.grid
    if rows:
        tiling = Tiling(rows.order, columns.order, rows.band, block)
    else:  # no row helps another, so all are one band
        tiling = Tiling(torch.arange(len(matrix), device=matrix.device), columns.order, len(matrix), block)
    tiles = tiling.tiles

    def for_each_weight(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(grid.group_size, 1) if grid.group_size else by_group

    weights = tiling.arrange(matrix)
    scales = tiling.arrange(for_each_weight(start.scales), fill=1.0)
    zero_points = torch.zeros_like(start.scales) if start.zeros is None else start.zeros.float()
    zero_points = tiling.arrange(for_each_weight(zero_points))
    u_transposed = padded(columns.matrix, weights.shape[0]).T
    u_within = torch.stack([u_transposed[at : at + block, at : at + block] for at in range(0, len(weights), block)])
    v = padded(rows.matrix, weights.shape[1]) if rows else None

    codes = torch.zeros_like(weights)
    errors = torch.zeros_like(weights)  # E
    # Until a tile is rounded, these two hold the feedback that it gets from other tiles, which saves two matrices.
    passed_down = torch.zeros_like(weights)  # E + E U, which V carries to later bands; before that, the column feedback
    targets = torch.zeros_like(weights)  # T; before that, the row feedback

    for wavefront in tiling.wavefronts():
        for block_index, band_index in wavefront:
            left, top = block_index * block, band_index * tiling.band
            its_columns, its_rows = slice(left, left + block), slice(top, top + tiling.band)
            passed_down[its_columns, its_rows] = u_transposed[its_columns, :left] @ errors[:left, its_rows]
            if v is not None:
                targets[its_columns, its_rows] = passed_down[its_columns, :top] @ v[:top, its_rows]

        block_indices, band_indices = torch.tensor(wavefront).unbind(1)
        here = block_indices, band_indices
        weight, scale, zero_point = tiles(weights)[here], tiles(scales)[here], tiles(zero_points)[here]
        from_left, from_above = tiles(passed_down)[here], tiles(targets)[here]
        target, u = weight + from_left + from_above, u_within[block_indices]
        steps, error = round_tiles(weight, target, u, scale, grid.low - zero_point, grid.high - zero_point)

        from_within = u @ error
        tiles(codes)[here] = steps + zero_point
        tiles(errors)[here] = error
        tiles(passed_down)[here] = from_left + from_within + error
        tiles(targets)[here] = target + from_within

    return QuantizedWeight(grid, tiling.restore(codes).char(), start.scales, start.zeros), tiling.restore(targets)
