"""Opens a `.pte` with the engine of its backend."""

from pathlib import Path

from runtime.engine import Engine
from runtime.qnn.engine import QnnEngine
from runtime.xnnpack import StockEngine, XnnpackEngine


def open_program(path: Path, backend: str, as_on_phone: bool = False) -> Engine:
    """With `as_on_phone`, only the methods that a phone's runner calls are used."""
    if backend == "qnn":
        return QnnEngine(path)
    return StockEngine(path) if as_on_phone else XnnpackEngine(path)
