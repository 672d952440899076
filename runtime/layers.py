"""The layers that hold weights: float at first, and quantized once a solver has been over them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.products import linear
from runtime.taps import Role, Tap
from runtime.weights import Grid, QuantizedWeight


class Weighted(nn.Module):
    """A matrix that is either a float parameter or a `QuantizedWeight`, never both."""

    def __init__(self, rows: int, columns: int, role: Role = Role.ACTIVATION) -> None:
        super().__init__()
        self.shape = rows, columns
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.quantized: QuantizedWeight | None = None
        self.out = Tap(role)

    def quantize(self, weight: QuantizedWeight) -> None:
        self.register_parameter("weight", None)
        self.quantized = weight

    def matrix(self) -> Tensor:
        return self.weight if self.quantized is None else self.quantized.dequantize()

    def assign(self, matrix: Tensor) -> None:
        """Hold a new float matrix. The old one is not written to: it may be tied, shared or memory-mapped."""
        self.weight, self.quantized = frozen(matrix), None


def per_token(x: Tensor) -> Tensor:
    """Rounds each row as XNNPACK does: 256 levels that span the row and zero."""
    low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
    steps = 255 / (high - low).clamp_min(1e-30)
    first = (low * steps).round()
    return (x * steps).round_().clamp_(first, first + 255).div_(steps)


class Linear(Weighted):
    def __init__(self, inputs: int, outputs: int, bias: bool, role: Role = Role.ACTIVATION) -> None:
        super().__init__(outputs, inputs, role)
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.dynamic = False  # each token's inputs are rounded to 8 bits, over their own range

    def forward(self, x: Tensor) -> Tensor:
        return self.out(linear(per_token(x) if self.dynamic else x, self.matrix(), self.bias))


class Embedding(Weighted):
    def forward(self, tokens: Tensor) -> Tensor:
        if self.quantized is None:
            return self.out(F.embedding(tokens, self.weight))
        return self.out(self.quantized.dequantize(tokens.flatten()).unflatten(0, tokens.shape))


class Scale(nn.Module):
    def __init__(self, factor: float, dim: int) -> None:
        super().__init__()
        self.register_buffer("factor", torch.full((dim,), factor, device="cpu"), persistent=False)
        self.gain, self.out = Tap(Role.CONSTANT), Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x * self.gain(self.factor))


class HidePadding(nn.Module):
    """Floors the logits of rows that the tokenizer lacks. The stock runner samples from all of them."""

    def __init__(self, tokens: int, rows: int) -> None:
        super().__init__()
        self.tokens = tokens
        real = torch.arange(rows, device="cpu") < tokens
        self.register_buffer("floor", torch.where(real, 0.0, -torch.inf), persistent=False)
        self.mask, self.out = Tap(Role.MASK), Tap(Role.LOGITS)

    def forward(self, logits: Tensor) -> Tensor:
        return self.out(logits + self.mask(self.floor))


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


def weighted(module: nn.Module) -> dict[str, Weighted]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, Weighted)}


def quantized_weights(module: nn.Module) -> dict[str, QuantizedWeight]:
    return {name: layer.quantized for name, layer in weighted(module).items() if layer.quantized}


def grids_of(module: nn.Module) -> dict[str, Grid]:
    return {name: layer.quantized.grid if layer.quantized else Grid(32) for name, layer in weighted(module).items()}


def densify(module: nn.Module, dtype: torch.dtype = torch.float32) -> None:
    """Hold every weight as a float tensor of one type, so that a decode step does not unpack it again."""
    for layer in weighted(module).values():
        layer.assign(layer.matrix().to(dtype))
    for part in module.modules():
        if isinstance(part, Scale):
            part.to(dtype)
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, frozen(parameter.to(dtype)))
