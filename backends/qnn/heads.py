"""Builds attention one head at a time, from a trace that has all heads at once.

By the compiler's estimate, ops on [1, heads, N, D] take far more cycles than the same ops on each head's [1, 1, N, D],
RoPE most of all. So each head is cut straight from its projection, which also needs no transpose.

Tracing every head would be slow. So `split_heads` gives a `Heads`, and any visitor that meets one is run for each head.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from backends.ir.builder import Site
from backends.ir.graph import Graph, Tensor
from backends.qnn import constants
from backends.qnn.encodings import HIDDEN_BY
from backends.qnn.visitors import VISITORS, encoding_of, sliced
from runtime.model.attention import Attention, DotProductAttention
from runtime.quantized.taps import Encoding


@torch.library.custom_op("halfbyte::split_heads", mutates_args=())
def split_heads_op(x: torch.Tensor, size: int) -> torch.Tensor:
    """From [1, N, heads * size] to [1, heads, N, size]."""
    raise NotImplementedError


@torch.library.custom_op("halfbyte::join_heads", mutates_args=())
def join_heads_op(x: torch.Tensor) -> torch.Tensor:
    """And back."""
    raise NotImplementedError


@torch.library.custom_op("halfbyte::hide", mutates_args=())
def hide_op(scores: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Stands for `scores + mask`, before a softmax."""
    raise NotImplementedError


split_heads_op.register_fake(lambda x, size: x.new_empty(1, x.shape[2] // size, x.shape[1], size))
join_heads_op.register_fake(lambda x: x.new_empty(1, x.shape[2], x.shape[1] * x.shape[3]))
hide_op.register_fake(lambda scores, mask: torch.empty_like(scores))


class HeadProducts(DotProductAttention):
    def __init__(self, attend: DotProductAttention) -> None:
        super().__init__()
        self._modules = attend._modules

    def forward(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        group = q.shape[1] // keys.shape[1]
        scores = self.scores(q @ keys.repeat_interleave(group, 1))
        weights = self.weights(self.masked(torch.ops.halfbyte.hide(scores, mask)).softmax(-1))
        return self.out(weights @ values.repeat_interleave(group, 1))


class ByHead(Attention):
    """Has the parts of another attention, and is only ever traced."""

    def __init__(self, attention: Attention) -> None:
        vars(self).update(vars(attention), _modules={**attention._modules, "attend": HeadProducts(attention.attend)})

    def split_heads(self, x: torch.Tensor, size: int) -> torch.Tensor:
        return torch.ops.halfbyte.split_heads(x, size)

    def join_heads(self, x: torch.Tensor) -> torch.Tensor:
        return torch.ops.halfbyte.join_heads(x)


@dataclass(frozen=True)
class Heads:
    """A tensor [1, heads, rows, columns], as one tensor for each head."""

    parts: Sequence[Tensor]
    plain = None

    @property
    def shape(self) -> tuple[int, ...]:
        return 1, len(self.parts), *self.parts[0].shape[2:]

    def stacked(self, graph: Graph) -> Tensor:
        first, *others = self.parts
        if not others:
            return first
        return graph.add(
            "Concat", f"{first.name}.all", list(self.parts), self.shape, first.quantization, axis=np.uint32(1)
        )


def split_heads(site: Site, x: Tensor, size: int) -> Heads:
    image = site.graph.add("Reshape", site.name, [x], (1, *x.shape), x.quantization)
    starts = range(0, x.shape[2], size)
    return Heads([sliced(site.graph, f"{site.name}.{at // size}", image, 3, at, at + size) for at in starts])


def join_heads(site: Site, x: Heads) -> Tensor:
    whole, encoding = x.parts[0], x.parts[0].quantization
    if len(x.parts) > 1:
        whole = site.graph.add("Concat", f"{site.name}.all", [*x.parts], (1, *site.shape), encoding, axis=np.uint32(3))
    return site.add("Reshape", [whole], encoding)


def repeat_heads(site: Site, x: Heads, count: int, _axis: int) -> Heads:
    """Query heads that share a key-value head read the same tensor."""
    return Heads([part for part in x.parts for _ in range(count)])


def hide(site: Site, scores: Tensor, mask: Tensor) -> Tensor:
    """Where the mask is not 0, the row's least score less `HIDDEN_BY`. The softmax then gives what adding it would.

    The compiler fuses just these ops with the softmax, which saves most over a long context.
    """
    graph, encoding = site.graph, constants.per_tensor(encoding_of(site, f"{site.path}.masked"))
    assert mask.quantization

    def number(name: str, value: float, grid: Encoding) -> Tensor:
        return site.constant(name, lambda label: constants.encoded(label, torch.tensor([value]), grid))

    name, mask_grid = f"{mask.name}.visible", Encoding(float(mask.quantization.scales[0]), mask.quantization.zero, 16)
    zero = number(f"{mask.name}.zero", 0.0, mask_grid)
    visible = graph.find(name) or graph.add("ElementWiseEqual", name, [mask, zero], mask.shape, "bool")
    reduction: dict[str, Any] = {"axes": np.array([3], np.uint32), "keep_dims": np.bool_(True)}
    least = graph.add(
        "ReduceMin", f"{site.name}.least", [scores], (*site.shape[:3], 1), scores.quantization, **reduction
    )
    margin = number("hidden_by", -HIDDEN_BY, Encoding.covering(-HIDDEN_BY, 0.0, 16))
    floor = graph.add("ElementWiseAdd", f"{site.name}.floor", [least, margin], least.shape, encoding)
    return site.add("ElementWiseSelect", [visible, scores, floor], encoding)


def for_each_head(visitor: Callable[..., Any]) -> Callable[..., Any]:
    def visit(site: Site, *arguments: Any, **options: Any) -> Any:
        flat: list[Any] = []
        fx.node.map_aggregate(arguments, flat.append)
        count = next((len(each.parts) for each in flat if isinstance(each, Heads)), None)
        if count is None:
            return visitor(site, *arguments, **options)

        def one_head(head: int) -> Tensor:
            own = replace(site, head=head)

            def part(x: Any) -> Any:
                if isinstance(x, Tensor) and len(x.shape) > 2 and x.shape[-3] > 1:  # the past, or the keys' offsets
                    return sliced(site.graph, f"{own.name}.part", x, len(x.shape) - 3, head, head + 1)
                return x.parts[head] if isinstance(x, Heads) else x

            return visitor(own, *fx.node.map_aggregate(arguments, part), **options)

        return Heads([one_head(head) for head in range(count)])

    return visit


HEAD_VISITORS: dict[Any, Callable[..., Any]] = {
    **{target: for_each_head(visitor) for target, visitor in VISITORS.items()},
    torch.ops.halfbyte.hide.default: for_each_head(hide),
    torch.ops.halfbyte.split_heads.default: split_heads,
    torch.ops.halfbyte.join_heads.default: join_heads,
    torch.ops.aten.repeat_interleave.self_int: repeat_heads,
}
