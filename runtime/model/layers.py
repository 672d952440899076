"""The layers that hold weights: float at first, and quantized once a solver has been over them."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runtime.model.products import linear
from runtime.quantized.taps import Role, Tap
from runtime.quantized.weights import Grid, QuantizedWeight

ALL = slice(None)
DENSE_BYTES = 2**30  # a copy of the weights that saves time is made only up to this size
SLAB = {"cpu": 2**22, "cuda": 2**26}  # weights converted at once: what a CPU's cache holds, or 256 MB of a GPU
# With few tokens, converting takes longer than multiplying, unless the slab stays in one core's own cache.
FEW_TOKENS, SMALL_SLAB = 16, 2**18


class Weighted(nn.Module):
    """A matrix: a float parameter, a `QuantizedWeight`, or for a while a function that computes its rows.

    It rests as it was stored, often in a mapped file, and is converted and sent to the device only while it is used.
    """

    like: Tensor  # empty; its device and type are those that the layer computes with

    def __init__(self, rows: int, columns: int, role: Role = Role.ACTIVATION) -> None:
        super().__init__()
        self.shape = rows, columns
        self.weight = nn.Parameter(torch.empty(rows, columns))
        self.quantized: QuantizedWeight | None = None
        self.computed: Callable[[Tensor | slice], Tensor] | None = None
        self.register_buffer("like", torch.empty(0, device="cpu"), persistent=False)
        self.out = Tap(role)

    def quantize(self, weight: QuantizedWeight) -> None:
        self.register_parameter("weight", None)
        self.quantized, self.computed = weight, None

    def assign(self, matrix: Tensor) -> None:
        """Hold a new float matrix. The old one is not written to: it may be tied, shared or memory-mapped."""
        self.weight, self.quantized, self.computed = frozen(matrix), None, None

    def compute(self, rows: Callable[[Tensor | slice], Tensor]) -> None:
        """Have a function supply the rows that are asked for."""
        self.register_parameter("weight", None)
        self.computed = rows

    @property
    def at_hand(self) -> bool:
        weight, like = self.weight, self.like
        return weight is not None and weight.dtype == like.dtype and weight.device == like.device

    def matrix(self, rows: Tensor | slice = ALL) -> Tensor:
        if self.computed:
            return self.computed(rows)
        if rows is ALL and self.at_hand:
            return self.weight
        device = self.like.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else self.like.dtype
        if self.quantized:
            return self.quantized.rows(rows).to(device).dequantize().to(dtype)
        return self.weight[rows.to(self.weight.device) if isinstance(rows, Tensor) else rows].to(device).to(dtype)


def slabs(shape: Sequence[int], size: int) -> list[slice]:
    """The rows of a matrix, about `size` weights at a time."""
    count = max(1, size // shape[1])
    return [slice(start, start + count) for start in range(0, shape[0], count)]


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
        x, bias = per_token(x) if self.dynamic else x, self.bias
        if self.at_hand or (torch.is_grad_enabled() and self.computed):
            return self.out(linear(x, self.matrix(), bias))
        few = x.is_cpu and x.shape[:-1].numel() <= FEW_TOKENS
        product = F.linear if few else linear  # oneDNN would lay each slab out again
        parts = [
            product(x, self.matrix(rows), None if bias is None else bias[rows])
            for rows in slabs(self.shape, SMALL_SLAB if few else SLAB[x.device.type])
        ]
        return self.out(torch.cat(parts, -1) if len(parts) > 1 else parts[0])


class Embedding(Weighted):
    def forward(self, tokens: Tensor) -> Tensor:
        if self.at_hand:
            return self.out(F.embedding(tokens, self.weight))
        with torch.autocast(tokens.device.type, enabled=False):  # the residual stream keeps its precision
            return self.out(self.matrix(tokens.flatten()).unflatten(0, tokens.shape))


class Scale(nn.Module):
    def __init__(self, factor: float, dim: int, role: Role = Role.ACTIVATION) -> None:
        super().__init__()
        self.register_buffer("factor", torch.full((dim,), factor, device="cpu"), persistent=False)
        self.gain, self.out = Tap(Role.CONSTANT), Tap(role)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x * self.gain(self.factor))


class SoftCap(nn.Module):
    """cap * tanh(logits / cap). The last norm's gain has already divided them."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.tanh, self.scale = Tap(Role.SIGNED_FRACTION), Scale(cap, 1, Role.LOGITS)

    def forward(self, x: Tensor) -> Tensor:
        return self.scale(self.tanh(x.tanh()))


class Offset(nn.Module):
    amounts: Tensor

    def __init__(self, amounts: Tensor) -> None:
        super().__init__()
        self.register_buffer("amounts", amounts, persistent=False)
        self.constant, self.out = Tap(Role.CONSTANT), Tap()

    def forward(self, x: Tensor) -> Tensor:
        return self.out(x + self.constant(self.amounts))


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
        layer.like = layer.like.to(dtype)
        layer.assign(layer.matrix())
    for part in module.modules():
        if isinstance(part, Scale):
            part.to(dtype)
        for name, parameter in list(part.named_parameters(recurse=False)):
            setattr(part, name, frozen(parameter.to(dtype)))


def dense_bytes(module: nn.Module, dtype: torch.dtype) -> int:
    """The memory that `densify` would take, beyond what is held or mapped already."""
    layers = weighted(module).values()
    kept = [w for w in layers if w.weight is not None and (w.weight.dtype, w.weight.device) == (dtype, w.like.device)]
    return sum(layer.shape[0] * layer.shape[1] for layer in layers if layer not in kept) * dtype.itemsize


def place(module: nn.Module, device: torch.device) -> None:
    """Compute on this device. All but the matrices move there."""
    for part in module.modules():
        for name, buffer in list(part.named_buffers(recurse=False)):
            setattr(part, name, buffer.to(device))
        for name, parameter in list(part.named_parameters(recurse=False)):
            if not (isinstance(part, Weighted) and name == "weight"):
                setattr(part, name, frozen(parameter.to(device)))
