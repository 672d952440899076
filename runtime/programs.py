"""Opens a `.pte` with the engine of its backend."""

from pathlib import Path
from typing import Any

from runtime.engine import Engine
from runtime.qnn.engine import QnnEngine


def open_program(path: Path, manifest: dict[str, Any]) -> Engine:
    return QnnEngine(path)
