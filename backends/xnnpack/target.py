"""XNNPACK's answers to the pipeline."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from backends.ir.graph import Graph, fingerprint
from backends.target import Calls
from runtime import bundle
from runtime.engines.pte.text_runner import FORWARD
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal

GROUP_STEP = 32  # its 4-bit kernels take this many inputs at a time


class XnnpackTarget:
    name, dynamic = "XNNPACK", True

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        if group_size and (bits != 4 or group_size % GROUP_STEP):
            raise Refusal(f"XNNPACK takes groups only of 4-bit weights, in multiples of {GROUP_STEP}. Change -G.")
        return Grid(bits, group_size, bfloat=bool(group_size))

    def runs(self, grid: Grid, embedding: bool = False) -> bool:
        if grid.group_size and not embedding:
            return grid.symmetric and grid.bits == 4 and grid.bfloat and grid.group_size % GROUP_STEP == 0
        return grid in (Grid(4, grid.group_size), Grid(8, grid.group_size))

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        if not find_spec("executorch"):
            raise Refusal(
                "XNNPACK needs the executorch package.\n"
                "Quantize here with --eval-only, then pass OUT/quantized as --model on a machine that has it."
            )

    def chunk(self, context: int) -> None:
        return None

    def build(self, model: Model) -> Graph:
        from backends.xnnpack.lower import build_graph

        return build_graph(model.decoder)

    def lower(self, model: Model, folder: Path, for_host: bool) -> dict[str, Any]:
        from backends.xnnpack.lower import write_pte

        graph = self.build(model)
        write_pte(model, graph, folder / bundle.PHONE_PTE)
        return {
            "backend": "xnnpack",
            "kv_cache": "inplace",
            "longest_prompt": model.decoder.context - 1,
            "ops_sha256": fingerprint({FORWARD: graph}),
        }

    def locate(self, model: Model, tokens: list[int], calls: Calls) -> str | None:
        return None
