"""llama.cpp's answers to the pipeline."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from backends.gguf.architectures import describe_model
from backends.gguf.backend import FILE, GROUP, GgufProgram
from backends.gguf.blocks import Q4_0, Q6_K, Q8_0, SUPERBLOCK, TYPES
from backends.gguf.engine import LlamaCppEngine
from backends.gguf.installation import MISSING, find_llama_cpp
from backends.gguf.native import BATCH
from backends.gguf.tensors import arrange
from backends.gguf.vocabulary import describe_tokenizer
from backends.gguf.writer import write_gguf
from backends.script import Call, Run, places, steps
from backends.target import LoweringCost, Target, Trial
from runtime.model.decoder import Decoder
from runtime.model.model import Model
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.records.program import Program
from runtime.system.errors import Refusal

FLOAT_BYTES, CACHE_BYTES = 4, 2
SPAN = 64  # positions at each place
WRITER_PER_WEIGHT_BYTE = 2  # the packed tensors, and those whose rows were moved


def script(decoder: Decoder) -> list[Call]:
    """llama.cpp has other kernels for a batch than for one token, so each place gets both."""
    calls = []
    for name, span in places(decoder, SPAN).items():
        middle = span.start + len(span) // 2
        calls += [Call(f"a batch {name}", span.start, middle), *steps(f"decoding {name}", range(middle, span.stop))]
    return calls


@dataclass(frozen=True)
class GgufTarget(Target):
    """Eager mode keeps float activations, as llama.cpp does on a GPU. On a CPU it rounds them, 32 to a scale."""

    longest_context = 131_072  # it computes RoPE's angles in float32, which are too coarse beyond this
    ties_head = float16_cache = True

    @property
    def name(self) -> str:
        return "llama.cpp"

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        if group_size not in (None, GROUP):
            raise Refusal(f"Q4_0 and Q8_0 have groups of {GROUP}, not of {group_size}. Drop that size.")
        return Q4_0 if bits == 4 else Q8_0

    def embedding_grid(self, bits: int, group_size: int | None) -> Grid:
        return self.weight_grid(bits, group_size)

    def layer_table_grid(self, bits: int, group_size: int) -> Grid:
        return self.weight_grid(bits, None)

    def head_grid(self, bits: int, inputs: int) -> Grid:
        """As in llama.cpp's own Q4_0 files. A small model's head is a large share of what each token reads."""
        return Q6_K if bits == 4 and inputs % SUPERBLOCK == 0 else Q8_0

    def runs(self, grid: Grid, embedding: bool = False) -> bool:
        return grid in TYPES

    def runs_layer_table(self, grid: Grid) -> bool:
        return self.runs(grid)

    def as_stored(self, weight: QuantizedWeight) -> QuantizedWeight:
        """A larger group becomes several with one scale."""
        old = weight.grid
        size, grid = old.group_size or weight.codes.shape[1], self.weight_grid(old.bits, None)
        if old.bits != grid.bits or old.floating or not old.symmetric or size % GROUP or weight.codes.min() < grid.low:
            return weight
        return replace(weight, grid=grid, scales=grid.snap(weight.scales.repeat_interleave(size // GROUP, 1)))

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        describe_model(decoder)

    def cost(self, decoder: Decoder, weight_bytes: float, verifies: bool) -> LoweringCost:
        weights = 2 * weight_bytes  # the file, and its weights repacked for the kernels
        logits = FLOAT_BYTES * BATCH * decoder.config.vocab_size
        running = weights + logits + CACHE_BYTES * decoder.state_size(decoder.context)
        return LoweringCost(WRITER_PER_WEIGHT_BYTE * weight_bytes, running, seconds=0)

    def build(self, model: Model) -> object:
        return describe_tokenizer(model.tokenizer), arrange(model.decoder, len(model.tokenizer))

    def lower(self, model: Model, folder: Path, for_host: bool) -> GgufProgram:
        return write_gguf(model, folder / FILE)

    def missing_runtime(self) -> str | None:
        return None if find_llama_cpp() else MISSING

    @contextmanager
    def trial(self, model: Model, folder: Path, program: Program) -> Iterator[Trial]:
        assert isinstance(program, GgufProgram)
        with LlamaCppEngine(folder / FILE) as engine:
            run = Run(lambda: engine, script(model.decoder))
            yield Trial([run], read_text=partial(engine.read_text, program.normal_form))
