"""Decorators that only tell the reader something. This imports nothing, so that `--help` is quick."""


def collective[T](function: T) -> T:
    """Under torchrun, every rank must call this function, at the same point of the work. See collectives.py."""
    return function
