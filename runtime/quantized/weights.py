"""The one quantized weight. Every solver returns it; checkpoints and backends read nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from runtime.system.errors import Refusal

LPBQ_LEVELS = 16  # the HTP stores a block's scale in 4 bits, as 1 to 16 times the channel's step
SMALLEST_SCALE = 1e-9  # keeps a row of zeros from dividing by zero
FP8 = torch.float8_e4m3fn
FLOAT16_RANGE = 2.0**-24, 65504.0  # of a magnitude that is not zero
LARGEST_MULTIPLE = 127  # in a superblock, a scale is stored as a signed byte


@dataclass(frozen=True)
class Grid:
    """The values that a weight matrix may take. Codes are signed: -8 to 7 at 4 bits."""

    bits: int
    group_size: int | None = None  # None: one scale for each output channel
    lpbq: bool = False  # group scales are whole multiples of one step for each channel
    symmetric: bool = True  # no zero points
    bfloat: bool = field(default=False, compare=False)  # group scales are bfloat16 values
    floating: bool = False  # codes are 8-bit floats (e4m3), not integers
    # Scales are float16 values of either sign, so a group's largest weight can always take the lowest code.
    signed_scales: bool = False
    # With those: this many inputs share one float16 step, and their groups' scales are whole multiples of it.
    superblock: int | None = None

    @property
    def low(self) -> int:
        """The 8-bit kernels that take signed scales move signs between bytes, and -128 has no opposite."""
        balanced = self.floating or (self.signed_scales and self.bits == 8)
        return -self.high if balanced else -(2 ** (self.bits - 1))

    @property
    def high(self) -> int:
        return int(torch.finfo(FP8).max) if self.floating else 2 ** (self.bits - 1) - 1

    def __str__(self) -> str:
        shape = f"{'blocks' if self.lpbq else 'groups'} of {self.group_size}" if self.group_size else "per-channel"
        kind = "fp8" if self.floating else f"{self.bits}-bit"
        return f"{kind} {shape}{'' if self.symmetric else ' with zero points'}"

    def grouped(self, matrix: Tensor) -> Tensor:
        """[out, in] as [out, groups, group size]."""
        return matrix.unflatten(1, (-1, self.group_size or matrix.shape[1]))

    def snap(self, scales: Tensor) -> Tensor:
        """The nearest scales [out, groups] that this grid can store."""
        if self.superblock:
            return torch.mul(*self.superblock_parts(scales)).flatten(1)
        if self.signed_scales:
            return nonzero_float16(scales)
        scales = scales.clamp_min(SMALLEST_SCALE)
        if not self.lpbq:
            return scales.bfloat16().float() if self.bfloat else scales
        steps, multiples = lpbq_parts(scales)
        return steps * multiples

    def superblock_parts(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Each superblock's step [out, superblocks, 1], and its groups' multiples of that [out, superblocks, groups].

        The largest multiple is always 127 or -127, so scales that are on the grid give back the parts that made them.
        """
        assert self.superblock and self.group_size
        scales = scales.unflatten(1, (-1, self.superblock // self.group_size))
        sizes = scales.abs()
        largest = sizes.amax(-1, keepdim=True)
        steps = nonzero_float16(largest / LARGEST_MULTIPLE)
        multiples = (sizes / steps).round().clamp(1, LARGEST_MULTIPLE).masked_fill(sizes == largest, LARGEST_MULTIPLE)
        return steps, multiples.copysign(scales)

    def size(self, rows: int, columns: int) -> float:
        """Bytes of codes, scales and zero points."""
        groups = columns // self.group_size if self.group_size else 1
        scales = 4 + groups if self.lpbq else (2 if self.bfloat else 4) * groups  # the HTP keeps a byte for each block
        if self.signed_scales:
            scales = groups + 2 * (columns // self.superblock) if self.superblock else 2 * groups
        return rows * (columns * self.bits / 8 + scales + (0 if self.symmetric else groups * self.bits / 8))


def nonzero_float16(values: Tensor) -> Tensor:
    """The nearest float16 values that can be divided by, as float32."""
    return values.abs().clamp(*FLOAT16_RANGE).half().float().copysign(values)


def lpbq_parts(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's step [out, 1] and each block's multiple of it. Exact on the grid, whose largest multiple is 16."""
    steps = scales.amax(1, keepdim=True) / LPBQ_LEVELS
    return steps, (scales / steps).round().clamp(1, LPBQ_LEVELS)


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = (codes - zeros) * scales, group by group along the input axis."""

    grid: Grid
    codes: Tensor  # int8 or FP8 [out, in]
    scales: Tensor  # float32 [out, groups]
    zeros: Tensor | None = None  # int8 [out, groups]
    order: Tensor | None = None  # GPTQ's desc_act: for each input, its column in `codes`
    narrow_bands: tuple[int, ...] = ()  # of an 8-bit head: the bands of rows that were solved at 4 bits; see bands.py

    @classmethod
    def nearest(cls, weight: Tensor, grid: Grid, scales: Tensor, zeros: Tensor | None = None) -> QuantizedWeight:
        steps = grid.grouped(weight) / scales[..., None]
        if not grid.floating:  # for which the cast rounds
            steps.round_()
        if zeros is not None:
            steps += zeros[..., None]
        codes = steps.clamp_(grid.low, grid.high).flatten(1).to(FP8 if grid.floating else torch.int8)
        return cls(grid, codes, scales, zeros)

    @classmethod
    def imported(
        cls, name: str, kind: Grid, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
    ) -> QuantizedWeight:
        """From a file's tensors, which show all of the grid but the `kind` of code.

        `groups` is each input's group. `codes` of a wider type than a byte are weights yet to be rounded.
        """
        scales, (size, spare) = scales.float().contiguous(), divmod(codes.shape[1], scales.shape[1])
        order, plain = None, torch.arange(codes.shape[1]) // size
        if spare or (groups is not None and not torch.equal(groups.long().sort().values, plain)):
            raise Refusal(f"{name} has groups of unequal size, which are not implemented.")
        if groups is not None and not torch.equal(groups.long(), plain):
            sorting = groups.argsort(stable=True)
            codes, order = codes[:, sorting], sorting.argsort()
        zeros = zeros.char().contiguous() if zeros is not None and zeros.char().any() else None
        grouped = scales.shape[1] > 1
        # No other tool's format has a word for these two, but the scales show them. Our own record states the grid.
        lpbq = grouped and zeros is None and torch.equal(torch.mul(*lpbq_parts(scales)), scales)
        bfloat = grouped and torch.equal(scales.bfloat16().float(), scales)
        grid = replace(kind, group_size=size if grouped else None, lpbq=lpbq, symmetric=zeros is None, bfloat=bfloat)
        if codes.is_floating_point() and codes.dtype != FP8:
            codes = cls.nearest(codes.float(), grid, scales, zeros).codes
        return cls(grid, codes.contiguous(), scales, zeros, order)

    def rows(self, rows: Tensor | slice) -> QuantizedWeight:
        rows = rows.to(self.codes.device) if isinstance(rows, Tensor) else rows
        zeros = None if self.zeros is None else self.zeros[rows]
        return QuantizedWeight(self.grid, self.codes[rows], self.scales[rows], zeros, self.order)

    def columns(self, indices: Tensor) -> QuantizedWeight:
        """Those of a per-channel or LPBQ matrix, at 8 bits, with codes as large as they go and so the finest steps."""
        indices = indices.to(self.codes.device)
        if self.grid.bits == 8:
            return QuantizedWeight(self.grid, self.codes[:, indices], self.scales)
        steps, multiples = lpbq_parts(self.scales)
        codes = self.grid.grouped(self.codes) * multiples[..., None]
        return QuantizedWeight(Grid(8), codes.flatten(1)[:, indices].char(), steps)

    def to(self, device: torch.device) -> QuantizedWeight:
        zeros, order = (part if part is None else part.to(device) for part in (self.zeros, self.order))
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device), zeros=zeros, order=order)

    @classmethod
    def stacked(cls, parts: Sequence[QuantizedWeight]) -> QuantizedWeight:
        """The rows of each part in turn, on the first one's grid."""
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
        return cls(parts[0].grid, codes, scales, torch.cat(zeros) if zeros else None, parts[0].order)

    def dequantize(self) -> Tensor:
        steps = self.grid.grouped(self.codes).float()
        if self.zeros is not None:
            steps -= self.zeros[..., None]
        matrix = steps.mul_(self.scales[..., None]).flatten(1)
        return matrix if self.order is None else matrix[:, self.order]

    @property
    def size(self) -> float:
        return self.grid.size(*self.codes.shape)
