"""Error-compensated rounding: each weight's rounding error is made up for by those not yet rounded.

It minimises tr(E Hin E^T Hout), where E is the error, Hin the Gram matrix of the layer's inputs and
Hout that of the loss gradient at its outputs. Without Hout this is GPTQ (Frantar et al., 2022). With
it, errors also pass from one band of rows to the next, after YAQA (Tseng et al., 2025).
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.weights import Grid, QuantizedWeight


@dataclass(frozen=True)
class Feedback:
    """A Hessian, factored for rounding along one axis."""

    order: Tensor  # the channels, in the order in which they are rounded
    matrix: Tensor  # [j, k]: how much of the j-th channel's error the k-th makes up; zero unless j comes first
    costs: Tensor  # the loss per squared error that nothing can make up, in that order


def damped(hessian: Tensor, damping: float) -> Tensor:
    """Positive definite, even with dead channels or fewer tokens than channels."""
    unit = hessian / hessian.diagonal().mean().clamp_min(1e-30)
    unit.diagonal().add_(damping)
    return unit


def factor(hessian: Tensor, damping: float, order: Tensor, band: int = 1) -> Feedback:
    """Write H = (I + U) D (I + U)^T, with U strictly upper triangular in blocks of `band` channels."""
    backward = order.flip(0)
    for attempt in range(8):  # rounding can leave a Gram matrix slightly indefinite
        lower, failed = torch.linalg.cholesky_ex(damped(hessian, max(damping, 1e-6) * 10**attempt)[backward][:, backward])
        if not failed:
            break
    upper = lower.flip(0, 1)
    costs = torch.empty_like(upper[0])
    if band == 1:
        costs = upper.diagonal().square()
        return Feedback(order, (upper / upper.diagonal()).triu_(1), costs)
    for start in range(0, len(upper), band):
        span = slice(start, start + band)
        pivot = upper[span, span].clone()
        costs[span] = pivot.square().sum(1)
        upper[:start, span] = torch.linalg.solve_triangular(pivot, upper[:start, span], upper=True, left=False)
        upper[span, span] = 0
    return Feedback(order, upper, costs)


def compensate(
    weight: Tensor, start: QuantizedWeight, columns: Feedback, rows: Feedback | None = None, band: int = 0, block: int = 32
) -> tuple[QuantizedWeight, Tensor]:
    """New codes for the scales and zero points of `start`.

    A tile is one band of rows by one block of columns, and depends on the tiles above and to its left.
    So the tiles of an anti-diagonal are rounded together, which keeps the Python loop short.
    """
    grid, (height, width) = start.grid, weight.shape
    row_order = rows.order if rows else torch.arange(height, device=weight.device)
    band = band if rows else height
    bands, blocks = -(-height // band), -(-width // block)
    padding = (0, bands * band - height, 0, blocks * block - width)

    def arrange(matrix: Tensor, fill: float = 0.0) -> Tensor:
        """In rounding order and transposed, so that a column is contiguous: [columns, rows]."""
        spread = matrix.repeat_interleave(width // matrix.shape[1], 1)
        return F.pad(spread[row_order][:, columns.order].T, padding, value=fill).contiguous()

    def tiles(matrix: Tensor) -> Tensor:
        return matrix.view(blocks, block, bands, band).permute(0, 2, 1, 3)

    target, scales = arrange(weight), arrange(start.scales, 1.0)
    zeros = arrange(torch.zeros_like(start.scales) if start.zeros is None else start.zeros.float())
    across = F.pad(columns.matrix, padding[2:] * 2).T.contiguous()
    down = F.pad(rows.matrix, padding[:2] * 2) if rows else None
    within = torch.stack([across[at : at + block, at : at + block] for at in range(0, len(across), block)])
    # errors: what rounding left of each band's target. carried: that, with the feedback along its row.
    errors, carried, steps = (torch.zeros_like(target) for _ in range(3))
    wanted_all = torch.zeros_like(target)

    for front in range(bands + blocks - 1):
        gs = range(max(0, front - blocks + 1), min(bands, front + 1))
        at = torch.tensor([front - g for g in gs]), torch.tensor(gs)
        for g in gs:
            c = (front - g) * block
            here = slice(c, c + block), slice(g * band, (g + 1) * band)
            carried[here] = across[here[0], :c] @ errors[:c, here[1]]
            if down is not None:
                wanted_all[here] = carried[here[0], : g * band] @ down[: g * band, here[1]]
        own, left = tiles(target)[at], tiles(carried)[at]
        wanted = own + left + tiles(wanted_all)[at]
        scale, zero, mixing = tiles(scales)[at], tiles(zeros)[at], within[at[0]]
        low, high = grid.low - zero, grid.high - zero
        error, step = torch.zeros_like(own), torch.empty_like(own)
        for j in range(block):
            one = slice(j, j + 1)
            value = torch.baddbmm(wanted[:, one], mixing[:, one], error).div_(scale[:, one])
            torch.clamp(value.round_(), low[:, one], high[:, one], out=step[:, one])
            torch.addcmul(own[:, one], step[:, one], scale[:, one], value=-1, out=error[:, one])
        inner = mixing @ error
        tiles(errors)[at], tiles(steps)[at], tiles(carried)[at] = error, step + zero, left + inner + error
        tiles(wanted_all)[at] = wanted + inner
    back = lambda m: m[:width, :height].T[row_order.argsort()][:, columns.order.argsort()]
    return QuantizedWeight(grid, back(steps).to(torch.int8), start.scales, start.zeros), back(wanted_all)
