"""Communication between the ranks that torchrun started. In a single process, each of these does nothing.

A collective is a function that every rank must call, at the same point of the work: a rank that calls it alone waits
for ever. Whatever calls a collective is one too, and is marked `@collective`.
"""

from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from runtime.system.marks import collective
from runtime.system.ranks import world
from runtime.system.shares import own_share


@collective
def broadcast[T](value: T) -> T:
    """The first rank's value, on every rank."""
    values = [value]
    if world() > 1:
        dist.broadcast_object_list(values)
    return values[0]


@collective
def all_gather[T](value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


@collective
def barrier() -> None:
    """Wait until every rank has come this far."""
    all_gather(None)


@collective
def all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks, in place."""
    if world() > 1:
        dist.all_reduce(tensor)
    return tensor


@collective
def all_reduce_gradients(parameters: Iterable[torch.Tensor]) -> None:
    """A rank that had no share of the batch adds zeros."""
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.contiguous()
        parameter.grad = all_reduce(gradient)


@collective
def parallel_map[T, U](function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """`map`, with each item computed on one rank. So `function` must not be a collective."""
    listed = list(items)
    shares = all_gather([function(item) for item in own_share(listed)])
    return [shares[index % world()][index // world()] for index in range(len(listed))]
