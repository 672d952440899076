"""How samples are dealt out among the ranks, so that an algorithm need not know its own. Nothing here communicates."""

import torch
from torch import Tensor

from runtime.system.ranks import rank, world


def own_share[Items: (Tensor, list)](items: Items) -> Items:
    """This rank's. They are dealt out in turn."""
    return items[rank() :: world()]


def within_own_share(indices: Tensor) -> Tensor:
    """For those of these items that this rank was dealt, their places in its share."""
    return indices[indices % world() == rank()] // world()


def one_for_each(count: int = 1) -> int:
    """The count, raised if need be so that every rank gets an item."""
    return max(count, world())


def even_batches(count: int, largest: int) -> tuple[Tensor, ...]:
    """The numbers below `count`, in batches of up to `largest`, and as many batches for each rank."""
    rounds = -(-count // (world() * largest))
    return torch.arange(count).tensor_split(min(count, rounds * world()))
