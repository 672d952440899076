"""XNNPACK's answers to the pipeline."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from backends.ir.graph import Graph, fingerprint
from backends.script import Run
from backends.target import WRITER_PER_FILE_BYTE, LoweringCost, Target, Trial
from backends.xnnpack.backend import XnnpackProgram
from backends.xnnpack.engine import StockEngine, XnnpackEngine
from backends.xnnpack.script import forward_from_script, forward_script, goes_back
from backends.xnnpack.state import CHUNK
from runtime import bundle
from runtime.engines.pte.text_runner import FORWARD
from runtime.model.attention import Attention
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.records.program import PHONE_PTE, Program
from runtime.system.errors import Refusal

FLOAT_BYTES, CACHE_BYTES = 4, 2
GROUP_STEP = 32  # its 4-bit kernels take this many inputs at a time


@dataclass(frozen=True)
class XnnpackTarget(Target):
    longest_context = 131_072  # positions are float32 in its graph, and RoPE's angles are too coarse beyond this
    for_executorch = rounds_per_token = float16_cache = True

    @property
    def name(self) -> str:
        return "XNNPACK"

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        if group_size and (bits != 4 or group_size % GROUP_STEP):
            raise Refusal(f"XNNPACK takes groups only of 4-bit weights, in multiples of {GROUP_STEP}. Change -G.")
        return Grid(bits, group_size, bfloat=bool(group_size))

    def runs(self, grid: Grid, embedding: bool = False) -> bool:
        if grid.group_size and not embedding:
            return grid.symmetric and grid.bits == 4 and grid.bfloat and grid.group_size % GROUP_STEP == 0
        return grid in (Grid(4, grid.group_size), Grid(8, grid.group_size))

    def as_stored(self, weight: QuantizedWeight) -> QuantizedWeight:
        if not weight.grid.group_size or (weight.scales <= 0).any():
            return weight
        grid = replace(weight.grid, lpbq=False, bfloat=True)
        return replace(weight, grid=grid, scales=grid.snap(weight.scales))

    def checks_drafts(self, decoder: Decoder) -> bool:
        return goes_back(decoder)

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        if not find_spec("executorch"):
            raise Refusal(
                "XNNPACK needs the executorch package.\n"
                "Quantize here with --eval-only, then pass OUT/quantized as --model on a machine that has it."
            )

    def cost(self, decoder: Decoder, weight_bytes: float, verifies: bool) -> LoweringCost:
        heads = max((attention.config.n_heads for attention in decoder.mixers(Attention)), default=0)
        scores = heads * CHUNK * decoder.context  # more than those of one key-value head, and their mask
        weights = 2 * weight_bytes  # the file, and its weights packed for the kernels
        running = weights + CACHE_BYTES * decoder.state_size(decoder.context) + FLOAT_BYTES * scores
        return LoweringCost(WRITER_PER_FILE_BYTE * weight_bytes, running, seconds=0)

    def build(self, model: Model) -> Graph:
        from backends.xnnpack.lower import build_graph

        return build_graph(model.decoder)

    def lower(self, model: Model, folder: Path, for_host: bool) -> XnnpackProgram:
        from backends.xnnpack.lower import write_pte

        graph = self.build(model)
        write_pte(model, graph, folder / PHONE_PTE)
        return XnnpackProgram(
            backend="xnnpack",
            executorch_version=version("executorch"),
            kv_cache="inplace",
            longest_prompt=model.decoder.context - 1,
            ops_sha256=fingerprint({FORWARD: graph}),
            file_sha256=bundle.sha256(folder / PHONE_PTE),
        )

    @contextmanager
    def trial(self, model: Model, folder: Path, program: Program) -> Iterator[Trial]:
        """Each method has a cache of its own."""
        path = folder / PHONE_PTE
        stock = Run(partial(StockEngine, path), forward_script(model.decoder))
        yield Trial([stock, Run(partial(XnnpackEngine, path), forward_from_script(model.decoder))])
