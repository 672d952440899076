"""Opens a `.pte` with the engine of its backend."""

from pathlib import Path

from runtime.engine import Engine
from runtime.qnn.engine import QnnEngine
from runtime.xnnpack import XnnpackEngine


def open_program(path: Path, backend: str) -> Engine:
    return QnnEngine(path) if backend == "qnn" else XnnpackEngine(path)
