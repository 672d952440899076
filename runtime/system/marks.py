"""Decorators that only tell the reader something. This imports nothing, so that `--help` is quick."""

from typing import TypeVar

T = TypeVar("T")


def collective(function: T) -> T:
    """Under torchrun, every rank must call this function, at the same point of the work. See collectives.py."""
    return function
