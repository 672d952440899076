"""Recurrent parts, as they are traced for XNNPACK, and the ops that they become. `state.py` writes those."""

import numpy as np
import torch
from torch import nn

from backends.ir.builder import Site
from backends.ir.graph import Tensor
from backends.ir.trace import replaced
from backends.xnnpack.ops import HeadsFirst, reshaped
from backends.xnnpack.state import DELAY, DELTA_RULE, between_delegates
from runtime.model.block import Block
from runtime.model.delta_net import DeltaRule
from runtime.model.recurrence import Delay


@torch.library.custom_op("halfbyte::delay", mutates_args=())
def delay_op(x: torch.Tensor, steps: int) -> list[torch.Tensor]:
    """`x` as it was `steps` tokens ago, and so on down to one token ago."""
    raise NotImplementedError


@torch.library.custom_op("halfbyte::delta_rule", mutates_args=())
def delta_rule_op(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
) -> torch.Tensor:
    raise NotImplementedError


delay_op.register_fake(lambda x, steps: [torch.empty_like(x) for _ in range(steps)])
delta_rule_op.register_fake(lambda q, k, v, decay, beta: torch.empty_like(v))


class KernelDelay(nn.Module):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, x: torch.Tensor, _state: None) -> list[torch.Tensor]:
        return [*torch.ops.halfbyte.delay(x, self.steps), x]


class KernelDeltaRule(nn.Module):
    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
        g, beta, _state = rest
        return torch.ops.halfbyte.delta_rule(q, k, v, g.exp(), beta)


def with_kernel_parts(block: Block) -> Block:
    """A shallow copy."""
    for path, part in list(block.named_modules()):
        if isinstance(part, Delay):
            block = replaced(block, path, KernelDelay(part.shape[0]))
        elif isinstance(part, DeltaRule):
            block = replaced(block, path, KernelDeltaRule())
    return block


def delay(site: Site, x: Tensor, steps: int) -> list[Tensor]:
    rows = reshaped(site, x, 1, 1, 1, x.shape[-1])  # the kernels take four axes
    with between_delegates(site.graph):
        earlier = [
            site.graph.add(DELAY, f"{site.name}.{back}", [rows], rows.shape, "float32", back=np.int32(back))
            for back in range(steps, 0, -1)
        ]
    return [reshaped(site, each, *x.shape) for each in earlier]


def transposed(site: Site, x: Tensor, kind: type[Tensor]) -> Tensor:
    """With its heads and its tokens swapped."""
    batch, first, second, *rest = x.shape
    result = kind(f"{site.name}.{len(site.graph.ops)}", (batch, second, first, *rest), plain="float32")
    return site.graph.append("StaticTranspose", [x], result)


def delta_rule(site: Site, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Tensor:
    inputs = q, k, v, *(reshaped(site, x, *x.shape[:3]) for x in gates)
    by_head = [transposed(site, x, HeadsFirst) for x in inputs]
    with between_delegates(site.graph):
        result = site.graph.append(DELTA_RULE, by_head, HeadsFirst(site.name, by_head[2].shape, plain="float32"))
    return transposed(site, result, Tensor)
