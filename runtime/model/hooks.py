"""Looks at, or replaces, what modules return."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def watching(watchers: Mapping[Any, Callable[[Tensor], Any]]) -> Iterator[None]:
    """Call each module's watcher with its output. A tensor that the watcher returns takes the output's place."""
    with ExitStack() as stack:
        for module, watcher in watchers.items():
            stack.enter_context(module.register_forward_hook(lambda _module, _inputs, x, watch=watcher: watch(x)))
        yield
