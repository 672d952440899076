"""QNN's answers to the pipeline."""

import shutil
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

from backends.qnn import encodings
from backends.qnn.lower import Compiler, build_program
from backends.qnn.probe import first_divergence
from backends.qnn.program import Program
from backends.qnn.shards import choose_shards, layer_sizes
from backends.qnn.socs import Soc
from backends.target import Calls
from runtime import bundle
from runtime.model.decoder import Decoder
from runtime.model.layers import grids_of
from runtime.model.model import Model
from runtime.qnn.sdk import library_folder
from runtime.quantized.weights import Grid
from runtime.system.errors import Refusal
from runtime.system.progress import note

SIDE_BY_SIDE = 500e6  # up to this size, the two files are compiled at once; past it, memory counts for more


@dataclass(frozen=True)
class QnnTarget:
    soc: Soc
    inplace: bool = False
    prefill: int | None = None
    shards: int | None = None
    dynamic = False

    @property
    def name(self) -> str:
        return self.soc.model

    def weight_grid(self, bits: int, group_size: int | None) -> Grid:
        return encodings.weight_grid(bits, group_size, self.soc)

    def runs(self, grid: Grid, embedding: bool = False) -> bool:
        return encodings.runs(grid, self.soc) and not (embedding and grid.group_size)

    def require(self, decoder: Decoder, grids: Mapping[str, Grid]) -> None:
        library_folder()
        self.prefill_length(decoder)
        sizes = layer_sizes(decoder, grids)
        if len(shards := choose_shards(sizes, self.shards)) > 1 and not self.shards:
            note(f"This model takes about {sum(sizes) / 2**30:.1f} GiB, so it is cut into {len(shards)} HTP contexts.")

    def chunk(self, context: int) -> int:
        length = 1 if self.inplace else self.prefill or min(128, context // 4)
        if length > context // 2:
            raise Refusal(f"--prefill_len may be at most half the context, which is {context // 2}.")
        return length

    def prefill_length(self, decoder: Decoder) -> int:
        """Qualcomm's runner hides only cached tokens behind a window, never those of the same call."""
        length = self.chunk(decoder.context)
        window = decoder.config.window if any(decoder.config.windowed) else None
        if window and self.prefill and self.prefill > window:
            raise Refusal(
                f"--prefill_len may be at most the model's sliding window, which is {window}: "
                "Qualcomm's runner would let a longer call see past it."
            )
        return min(length, window or length)

    def build(self, model: Model) -> Program:
        shards = choose_shards(layer_sizes(model.decoder, grids_of(model.decoder)), self.shards)
        return build_program(model, self.prefill_length(model.decoder), shards)

    def lower(self, model: Model, folder: Path, for_host: bool) -> dict[str, Any]:
        soc, context, prefill = self.soc, model.decoder.context, self.prefill_length(model.decoder)
        phone_file, host_file = folder / bundle.PHONE_PTE, folder / bundle.EMULATOR_PTE
        shared, size = soc.shares_weights and not self.inplace, sum(layer_sizes(model.decoder, grids_of(model.decoder)))
        files = {phone_file: shared} | ({host_file: False} if for_host and shared else {})
        at_once = len(files) if size < SIDE_BY_SIDE else 1
        # The compilers close first, so that an error or a Ctrl-C does not wait for their threads.
        with ThreadPoolExecutor(at_once) as pool, ExitStack() as stack:
            compilers = [stack.enter_context(Compiler()) for _ in range(at_once)]
            program = self.build(model)
            fingerprint, jobs = program.fingerprint, zip(cycle(compilers), files.items())
            results = [pool.submit(by.compile, program, soc.model, path, share) for by, (path, share) in jobs]
            compiled, *_ = (result.result() for result in results)
        if for_host and not shared:  # the emulator can load the phone's own file
            shutil.copyfile(phone_file, host_file)
        return {
            "backend": "qnn",
            "soc": soc.model,
            "htp": soc.htp,
            "qnn_version": compiled.qnn_version,
            "kv_cache": "inplace" if self.inplace else "concat",
            "prefill_len": prefill,
            "longest_prompt": context - prefill,
            "shards": [len(shard) for shard in program.shards],
            "predicted_bytes": round(size * (1 if shared else len(program.graphs))),
            "ops_sha256": fingerprint,
            "context_sha256": compiled.digests,
            "traffic": compiled.traffic,
        }

    def locate(self, model: Model, tokens: list[int], calls: Calls) -> str | None:
        return first_divergence(model, self.build(model), self.soc, tokens, calls)
