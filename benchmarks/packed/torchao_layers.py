"""The same codes and scales on torchao's tensors, to time beside `runtime.engines.pytorch.packed`.

torchao's own constructors quantize a float matrix again, so its tensors are built from their parts.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from torchao.prototype.quantization.int4.int4_opaque_tensor import Int4OpaqueTensor
from torchao.quantization import Float8Tensor, Int4TilePackedTo4dTensor, Int8Tensor

from runtime.engines.pytorch.packed import Int4

GPU_INT4_INPUTS = 1024  # torchao pads the inputs to a multiple of this


def int4_tensor(weight):
    """torchao has no function that packs given codes, so they are packed as our own layers do it."""
    shape, group = weight.codes.shape, weight.grid.group_size
    if weight.codes.is_cuda:
        extra = -shape[1] % GPU_INT4_INPUTS
        groups = (0, extra // group if group else 0)
        zeros = None if weight.zeros is None else F.pad(weight.zeros, groups)
        weight = replace(
            weight, codes=F.pad(weight.codes, (0, extra)), scales=F.pad(weight.scales, groups), zeros=zeros
        )
    packed = Int4(weight, None)
    table = (packed.table * packed.gains[:, None]).bfloat16()
    kind = Int4TilePackedTo4dTensor if weight.codes.is_cuda else Int4OpaqueTensor
    return kind(packed.nibbles, table, [1, packed.group], shape)


class TorchaoLinear(nn.Module):
    def __init__(self, weight):
        super().__init__()
        whole_row = [1, weight.codes.shape[1]]
        if weight.grid.bits == 4:
            tensor = int4_tensor(weight)
        elif weight.grid.floating:
            tensor = Float8Tensor(weight.codes, weight.scales, whole_row, dtype=torch.bfloat16)
        else:
            tensor = Int8Tensor(weight.codes, weight.scales, whole_row, torch.bfloat16)
        self.weight = nn.Parameter(tensor, requires_grad=False)

    def forward(self, x):
        return F.linear(x.bfloat16(), self.weight).to(x.dtype)
