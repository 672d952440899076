"""QNN's answers to the pipeline."""

import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import cycle
from pathlib import Path

from torch import Tensor

from backends.qnn import encodings
from backends.qnn.backend import EMULATOR_PTE, QnnProgram
from backends.qnn.build import for_chip, suits_stock_runner, takes_window_mask
from backends.qnn.contract import TREE_WIDTH, Shape, further_shapes, lookahead_names
from backends.qnn.cost import SIDE_BY_SIDE, lowering_cost, shards_for_memory
from backends.qnn.host.engine import QnnEngine
from backends.qnn.host.further import Twins
from backends.qnn.lower import Compiler, build_program
from backends.qnn.methods import Methods
from backends.qnn.probe import first_divergence
from backends.qnn.script import emulator_runs
from backends.qnn.shards import choose_shards, layer_sizes
from backends.qnn.socs import Soc
from backends.qnn.stock_runner import WITH_WINDOW_MASK, WITHOUT_WINDOW_MASK
from backends.runners import RunnerSettings
from backends.target import Calls, LoweringCost, Ranges, StaticActivations, Target, Trial
from runtime import bundle
from runtime.model.activations import cache_bits
from runtime.model.decoder import Decoder
from runtime.model.delta_net import DeltaNet
from runtime.model.layers import grids_of
from runtime.model.model import Model
from runtime.qnn.sdk import library_folder
from runtime.quantized.taps import Encoding
from runtime.quantized.weights import Grid, QuantizedWeight
from runtime.records.program import PHONE_PTE, Program
from runtime.system.errors import Refusal
from runtime.system.progress import note

# A delta net's prefill holds a matrix of this size squared for each head. At 128 those spill from the HTP's own memory:
# a token then takes as many cycles, and the compiler searches eight times as long for a schedule.
DELTA_NET_CHUNK = 64


@dataclass(frozen=True)
class HtpActivations(StaticActivations):
    soc: Soc
    kv_bits: int | None  # what the user fixed
    floors_sums = True

    @property
    def cache_widths(self) -> tuple[int, ...]:
        if self.kv_bits:
            return (self.kv_bits,)
        return (8, 16) if self.soc.has_wide_matmul else (8,)

    def encodings(self, decoder: Decoder, ranges: Ranges, cache_bits: int) -> dict[str, Encoding]:
        return encodings.choose_encodings(decoder, ranges, cache_bits)

    def with_room_for(
        self, weight: QuantizedWeight, bias: Tensor | None, inputs: Encoding, outputs: Encoding
    ) -> QuantizedWeight:
        return encodings.with_room_for(weight, bias, inputs, outputs)


@dataclass(frozen=True)
class QnnTarget(Target):
    soc: Soc
    inplace: bool = False
    prefill: int | None = None
    shards: int | None = None
    kv_bits: int | None = None
    further_methods: bool = True
    lookahead: bool = False
    for_executorch = True
    longest_context = 32_768  # attention's weights have 16 bits, and an even spread then leaves each only two steps

    @property
    def name(self) -> str:
        return self.soc.model

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        return encodings.weight_grid(bits, group_size, self.soc)

    def runs(self, grid: Grid, embedding: bool = False) -> bool:
        return encodings.runs(grid, self.soc) and not (embedding and grid.group_size)

    @property
    def has_groups(self) -> bool:
        return self.soc.has_blocks

    @property
    def static(self) -> HtpActivations:
        return HtpActivations(self.soc, self.kv_bits)

    def remedies(self, decoder: Decoder) -> list[str]:
        return ["--kv-bits 16"] if cache_bits(decoder) == 8 and self.soc.has_wide_matmul else []

    def runner_settings(self, decoder: Decoder) -> RunnerSettings | None:
        if self.inplace or not suits_stock_runner(decoder):
            return None
        return WITH_WINDOW_MASK if takes_window_mask(decoder) else WITHOUT_WINDOW_MASK

    def has_stock_runner(self, decoder: Decoder) -> bool:
        return self.inplace or suits_stock_runner(decoder)

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        library_folder()
        self.prefill_length(decoder)
        if self.inplace and (decoder.recurrent_parts or decoder.config.shares_caches or decoder.layer_inputs):
            raise Refusal(
                "--kv-cache inplace has no recurrent state, shared caches or per-layer embeddings. "
                "Drop it, or use -qmode 8da4w for TextLLMRunner."
            )
        if decoder.mixers(DeltaNet) and not self.soc.has_float16:
            raise Refusal(f"A delta net runs in float16, which {self.soc.model} lacks. Use -qmode 8da4w.")
        if self.lookahead and not (self.further_shapes(decoder) and suits_stock_runner(decoder)):
            raise Refusal(
                f"--lookahead takes further methods: HTP v73 or later, the concat cache, a prefill above {TREE_WIDTH} "
                "tokens, and a model that Qualcomm's runner can drive. Drop it."
            )
        if len(shards := self.cut(decoder, grids)) > 1 and not self.shards:
            size = sum(layer_sizes(decoder, grids)) / 2**30
            note(f"This model takes about {size:.1f} GiB, so it is cut into {len(shards)} HTP contexts.")

    def cut(self, decoder: Decoder, grids: Mapping[str, Grid]) -> list[range]:
        least = shards_for_memory(decoder, len(self.further_shapes(decoder)))
        return choose_shards(layer_sizes(decoder, grids), self.shards, least)

    @property
    def shares_weights(self) -> bool:
        """If so, the emulator cannot load the phone's file, and gets one of its own."""
        return self.soc.shares_weights and not self.inplace

    def further_shapes(self, decoder: Decoder) -> list[Shape]:
        """Without shared weights, each further method would hold them all again.

        A recurrent state takes no tree, and each twin would hold a per-layer table again.
        """
        wanted = self.further_methods and self.shares_weights and decoder.rewinds and not decoder.layer_inputs
        return further_shapes(self.prefill_length(decoder), decoder.context) if wanted else []

    def checks_drafts(self, decoder: Decoder) -> bool:
        return bool(self.further_shapes(decoder))

    def savings(self, decoder: Decoder) -> list[str]:
        return ["more --shards", *(["--no-further-methods"] if self.further_shapes(decoder) else [])]

    def cost(self, decoder: Decoder, weight_bytes: float, verifies: bool) -> LoweringCost:
        files = 2 if verifies and self.shares_weights else 1
        prefill, further = self.prefill_length(decoder), len(self.further_shapes(decoder))
        return lowering_cost(decoder, weight_bytes, prefill, self.shards, files, further, verifies)

    def chunk(self, context: int) -> int:
        length = 1 if self.inplace else self.prefill or min(128, context // 4)
        if length > context // 2:
            raise Refusal(f"--prefill_len may be at most half the context, which is {context // 2}.")
        return length

    def prefill_length(self, decoder: Decoder) -> int:
        """Qualcomm's runner hides only cached tokens behind a window, never those of the same call."""
        length = self.chunk(decoder.context)
        if decoder.mixers(DeltaNet) and not self.prefill:
            length = min(length, DELTA_NET_CHUNK)
        window = decoder.config.window
        if window and self.prefill and self.prefill > window:
            raise Refusal(
                f"--prefill_len may be at most the model's sliding window, which is {window}: "
                "Qualcomm's runner would let a longer call see past it."
            )
        return min(length, window or length)

    def build(self, model: Model) -> Methods:
        shards = self.cut(model.decoder, grids_of(model.decoder))
        prefill, further = self.prefill_length(model.decoder), self.further_shapes(model.decoder)
        return for_chip(build_program(model, prefill, shards, further=further), self.soc)

    def lower(self, model: Model, folder: Path, for_host: bool) -> QnnProgram:
        soc, context, prefill = self.soc, model.decoder.context, self.prefill_length(model.decoder)
        phone_file, host_file = folder / PHONE_PTE, folder / EMULATOR_PTE
        shared, size = self.shares_weights, sum(layer_sizes(model.decoder, grids_of(model.decoder)))
        files = {phone_file: shared} | ({host_file: False} if for_host and shared else {})
        at_once = len(files) if size < SIDE_BY_SIDE else 1
        # The compilers close first, so that an error or a Ctrl-C does not wait for their threads.
        with ThreadPoolExecutor(at_once) as pool, ExitStack() as stack:
            compilers = [stack.enter_context(Compiler()) for _ in range(at_once)]
            program = self.build(model)
            fingerprint, jobs = program.fingerprint, zip(cycle(compilers), files.items())
            names = lookahead_names(context) if self.lookahead else {}
            results = [
                pool.submit(by.compile, program.renamed(names) if share else program.stock, soc.model, path, share)
                for by, (path, share) in jobs
            ]
            compiled, *_ = (result.result() for result in results)
        if for_host and not shared:  # the emulator can load the phone's own file
            shutil.copyfile(phone_file, host_file)
        return QnnProgram(
            backend="qnn",
            executorch_version=version("executorch"),
            kv_cache="inplace" if self.inplace else "concat",
            longest_prompt=context - prefill,
            ops_sha256=fingerprint,
            file_sha256=bundle.sha256(phone_file),
            soc=soc.model,
            htp=soc.htp,
            qnn_version=compiled.qnn_version,
            prefill_len=prefill,
            shards=tuple(len(shard) for shard in program.shards),
            predicted_bytes=round(size * (1 if shared else len(program.graphs))),
            context_sha256=tuple(compiled.digests),
            traffic=compiled.traffic,
            cycles=compiled.cycles or None,
            renamed=names,
        )

    @contextmanager
    def trial(self, model: Model, folder: Path, program: Program) -> Iterator[Trial]:
        assert isinstance(program, QnnProgram)
        with QnnEngine(folder / EMULATOR_PTE, Twins(lambda: model.decoder, program, folder / PHONE_PTE)) as emulator:
            compare = partial(emulator.compare, folder / PHONE_PTE, program)
            yield Trial(emulator_runs(model.decoder, emulator), compare)

    def locate(self, model: Model, tokens: list[int], calls: Calls) -> str | None:
        return first_divergence(model, self.build(model).stock, self.soc, tokens, calls)
