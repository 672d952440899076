"""Layers that multiply by quantized weights without ever holding them as floats.

PyTorch's packed kernels are fast only in bfloat16, so inputs and sums are rounded to that. Each row's
largest scale is applied afterwards in float32, which leaves per-channel and LPBQ weights exact.

torchao lays out the int4 kernels' scales, but its tensors are slower (`python -m benchmarks.packed --torchao`). Its
int4 tensors call the same kernels, but also on prompts, and it has no function that packs given codes. Its int8 and fp8
tensors convert the whole matrix at each call. So the kernels' private names are called here, and nowhere else.
"""

import torch
from torch import Tensor, nn

from runtime.model.decoder import Decoder
from runtime.model.layers import SLAB, Embedding, Linear, densify, weighted
from runtime.model.products import linear
from runtime.quantized.weights import SMALLEST_SCALE, QuantizedWeight

INT4_GROUPS = (256, 128, 64, 32)  # those that the kernels take
TILE = 16  # the CPU's int4 kernel needs a multiple of this many outputs, and its int8 kernel as many inputs
# The kernels unpack again for every few tokens. Beyond this many, it is quicker to unpack once and multiply floats.
NARROW = {"cpu": 24, "cuda": 160}


class Packed(nn.Module):
    """Any grid, at a byte for each weight. Each call converts the codes, which torch.compile fuses with the product."""

    codes: Tensor
    gains: Tensor  # [out]: each row's largest scale
    steps: Tensor | None  # [out, groups, 1]: the scales, as shares of the gains; None where all are 1
    zeros: Tensor | None
    columns: Tensor | None  # for each column of the codes, its input
    bias: Tensor | None

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.grid = weight.grid
        per_channel = weight.scales.shape[1] == 1
        gains = weight.scales[:, 0] if per_channel else weight.scales.abs().amax(1).clamp_min(SMALLEST_SCALE)
        has_bfloat16 = weight.codes.is_cuda or torch.cpu._is_avx512_bf16_supported()
        self.wide_dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self.hold(
            codes=weight.codes.clone(),  # aligned, as the CPU's kernel needs, and no view of a larger tensor
            gains=gains.contiguous(),
            steps=None if per_channel else (weight.scales / gains[:, None])[..., None].bfloat16(),
            zeros=None if weight.zeros is None else weight.zeros[..., None],
            columns=None if weight.order is None else weight.order.argsort(),
            bias=None if bias is None else bias.detach().to(gains.device, torch.float32),
        )

    def hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)

    def unpack(self, rows: slice) -> Tensor:
        return self.codes[rows]

    def matrix(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """These rows, but for their gains."""
        matrix = self.grid.grouped(self.unpack(rows).to(dtype))
        if self.zeros is not None:
            matrix -= self.zeros[rows].to(dtype)
        return (matrix if self.steps is None else matrix.mul_(self.steps[rows])).flatten(1)

    def product(self, x: Tensor) -> Tensor:
        if len(x) == 1 and x.is_cuda and torch.compiler.is_compiling():  # one kernel, which reads each code once
            x = x.as_strided(x.shape, x.stride())  # has x stored; else each output row would compute it again
            return (self.matrix(slice(None), torch.float32) * x).sum(1)[None]
        x, count = x.to(self.wide_dtype), TILE * max(1, SLAB[x.device.type] // x.shape[1] // TILE)
        parts = [linear(x, self.matrix(slice(at, at + count), x.dtype)) for at in range(0, len(self.gains), count)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        y = self.product(rows if self.columns is None else rows[:, self.columns]).to(x.dtype).mul_(self.gains)
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], -1)


class Int8(Packed):
    """Per-channel, on a CPU. PyTorch's CUDA kernel for this is slower than converting the codes."""

    ones: Tensor

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        super().__init__(weight, bias)
        self.hold(ones=torch.ones_like(self.gains, dtype=torch.bfloat16))

    def product(self, x: Tensor) -> Tensor:
        if len(x) > NARROW["cpu"]:
            return super().product(x)
        return torch._weight_int8pack_mm(x.bfloat16().contiguous(), self.codes, self.ones)


class Int4(Packed):
    """The tinygemm kernels, which compute (nibble - 8) * step + offset. A GPU keeps only the nibbles."""

    nibbles: Tensor
    table: Tensor  # [groups, out, 2]: steps and offsets

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None) -> None:
        from torchao.quantization.utils import pack_tinygemm_scales_and_zeros  # slow to import

        super().__init__(weight, bias)
        (outputs, inputs), codes = weight.codes.shape, weight.codes + 8
        self.group = next(size for size in INT4_GROUPS if (self.grid.group_size or inputs) % size == 0)
        steps = torch.ones_like(self.gains)[:, None] if self.steps is None else self.steps[..., 0].float()
        offsets = steps * (0 if self.zeros is None else -self.zeros[..., 0].float())
        repeats = inputs // self.group // steps.shape[1]  # the kernel's groups may be smaller than the weight's
        by_group = (part.repeat_interleave(repeats, 1).bfloat16() for part in (steps, offsets))
        self.hold(table=pack_tinygemm_scales_and_zeros(*by_group))
        if codes.is_cuda:
            pairs = codes.view(torch.uint8).view(outputs, -1, 2)
            inner_tiles = next(count for count in (8, 4, 2) if inputs % (TILE * count) == 0)
            nibbles = torch._convert_weight_to_int4pack(pairs[..., 0] << 4 | pairs[..., 1], inner_tiles)
            self.hold(nibbles=nibbles, codes=None)
            if not torch.equal(self.unpack(slice(0, TILE)), weight.codes[:TILE]):  # PyTorch does not promise its layout
                self.hold(codes=weight.codes)
        else:
            self.hold(nibbles=torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1))

    def unpack(self, rows: slice) -> Tensor:
        if self.codes is not None:
            return self.codes[rows]
        tiles = self.nibbles[rows.start // 8 : rows.stop // 8]  # of 8 outputs, each spread over 4 lanes of a warp
        pairs = tiles.view(torch.int8).view(*tiles.shape[:2], 8, 4, -1, 2, 2)
        nibbles = torch.stack([pairs, pairs >> 4], -1).bitwise_and_(15).sub_(8)
        return nibbles.permute(0, 2, 1, 4, 6, 7, 3, 5).reshape(8 * len(tiles), -1)

    def product(self, x: Tensor) -> Tensor:
        if len(x) > NARROW[x.device.type]:
            return super().product(x)
        kernel = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return kernel(x.bfloat16().contiguous(), self.nibbles, self.group, self.table)


def kernel_for(weight: QuantizedWeight, device: torch.device) -> type[Packed]:
    grid, (outputs, inputs) = weight.grid, weight.codes.shape
    if device.type == "cuda":
        capable = torch.cuda.get_device_capability(device)[0] >= 8
    else:  # on other processors the kernels are scalar loops
        capable = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if capable and grid.bits <= 4 and outputs % TILE == 0 and (grid.group_size or inputs) % min(INT4_GROUPS) == 0:
        return Int4
    plain = grid.symmetric and not grid.group_size and not grid.floating
    return Int8 if capable and device.type == "cpu" and plain and inputs % TILE == 0 else Packed


def as_floats(decoder: Decoder, device: torch.device, dtype: torch.dtype) -> None:
    """`densify` on the device, one layer at a time."""
    for layer in weighted(decoder).values():
        if layer.quantized:
            layer.quantize(layer.quantized.to(device))
        densify(layer.to(device), dtype)
    densify(decoder.to(device), dtype)


@torch.no_grad()
def pack(decoder: Decoder, device: torch.device, dtype: torch.dtype = torch.float32, convert: bool = True) -> None:
    """Move a decoder to the device one layer at a time, its quantized linears packed and all else in `dtype`.

    The decoder must have float activations. Without `convert`, a layer that no kernel fits is held as floats.
    """
    for name in list(weighted(decoder)):
        layer = decoder.get_submodule(name)
        if isinstance(layer, Linear) and (weight := layer.quantized):
            kernel = kernel_for(weight, device)
            if convert or kernel is not Packed:
                decoder.set_submodule(name, kernel(weight.to(device), layer.bias))
    tables = {layer: layer.quantized for layer in decoder.modules() if isinstance(layer, Embedding) and layer.quantized}
    for embedding in tables:
        embedding.assign(torch.empty(0, 0))  # so that the table is never expanded
    as_floats(decoder, device, dtype)
    for embedding, table in tables.items():
        embedding.quantize(table.to(device))
