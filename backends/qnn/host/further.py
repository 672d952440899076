"""Compiles a twin of a further method when the emulator needs one.

The emulator cannot load methods that share weights, so each twin holds all of them again. `emulator.pte` has only the
stock runner's two methods, and no other twin is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path

from backends.qnn.backend import QnnProgram
from backends.qnn.build import concat_graph
from backends.qnn.contract import Shape
from backends.qnn.lower import compile_program
from backends.qnn.methods import Methods
from runtime import bundle
from runtime.checkpoint.load import load_model
from runtime.model.decoder import Decoder
from runtime.system.errors import Refusal
from runtime.system.progress import note


@dataclass(frozen=True)
class Twins:
    decoder: Callable[[], Decoder]
    program: QnnProgram
    phone_file: Path | None = None  # if given, each twin is compared with its method there

    @classmethod
    def of_bundle(cls, folder: Path) -> Twins | None:
        """From the bundle's quantized checkpoint, which is read only if a twin is needed."""
        manifest = bundle.read_manifest(folder) if bundle.is_bundle(folder) else None
        if manifest is None or not isinstance(manifest.target, QnnProgram):
            return None

        @cache
        def decoder() -> Decoder:
            try:
                bundle.require_intact(folder, manifest, bundle.checkpoint_files(manifest))
            except Refusal as error:
                error.add_note("It is needed only to check drafts on the emulator, which --no_speculate turns off.")
                raise
            note("Compiling the graph that checks drafts for the emulator. --no_speculate does without it.")
            return load_model(str(folder), manifest.context).decoder

        return cls(decoder, manifest.target)

    def compile(self, shape: Shape, path: Path) -> None:
        shards = [range(*ends) for ends in pairwise(accumulate(self.program.shards, initial=0))]
        graph = concat_graph(self.decoder(), shape.width, shape.context, {})
        compile_program(Methods({shape.method: graph}, {}, shards), self.program.soc, path)
