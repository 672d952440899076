"""Opens a `.pte` with the engine of its backend."""

from pathlib import Path

from backends.qnn.host.engine import QnnEngine
from backends.xnnpack.engine import XnnpackEngine
from runtime.engines.engine import Engine


def open_program(path: Path, backend: str) -> Engine:
    return QnnEngine(path) if backend == "qnn" else XnnpackEngine(path)
