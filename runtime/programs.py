"""Opens a `.pte` with the engine of its backend."""

from pathlib import Path
from typing import Any

from runtime.engine import Engine
from runtime.qnn.engine import QnnEngine
from runtime.xnnpack import XnnpackEngine


def open_program(path: Path, manifest: dict[str, Any]) -> Engine:
    return XnnpackEngine(path) if manifest["target"]["backend"] == "xnnpack" else QnnEngine(path)
