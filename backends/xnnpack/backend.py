"""Any phone's CPU, through XNNPACK: what the catalog knows of it. This imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from backends.catalog import Backend, Scheme, TargetOptions
from runtime.records.program import PteProgram, Rows

if TYPE_CHECKING:
    from backends.target import Target
    from runtime.engines.engine import Engine


@dataclass(frozen=True, kw_only=True)
class XnnpackProgram(PteProgram):
    def rows(self) -> Rows:
        yield "The app must ship", f"XNNPACK and the LLM kernels, and ExecuTorch {self.executorch_version}"


class Xnnpack(Backend):
    title = "XNNPACK"
    schemes = Scheme("8da4w", 4, "xnnpack", group_size=32, rare_share=7 / 8), Scheme("8da8w", 8, "xnnpack")
    static_ranges = False
    kv_cache = "inplace"
    program = XnnpackProgram

    def target(self, options: TargetOptions) -> Target:
        from backends.xnnpack.target import XnnpackTarget

        return XnnpackTarget()

    def engine(self, path: Path) -> Engine:
        from backends.xnnpack.engine import XnnpackEngine

        return XnnpackEngine(path)
