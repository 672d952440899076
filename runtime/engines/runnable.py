"""Opens any SOURCE as an engine with its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runtime import bundle, fleet
from runtime.checkpoint.load import bundle_folder, check_within, open_checkpoint
from runtime.engines.engine import Engine
from runtime.engines.execution import EXACT, Execution
from runtime.engines.pytorch.host import host_engine
from runtime.source import Source, paths
from runtime.system import ranks
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.system.progress import stage

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt")  # of two in one folder, the first is read


class Runnable:
    """A SOURCE whose tokenizer and context length are known, and whose weights are not yet loaded."""

    def __init__(self, source: Source, context: int | None = None, execution: Execution = EXACT) -> None:
        fleet.refuse_as_model(source)
        self.execution, self.bundle = execution, bundle_folder(source)
        self.manifest = bundle.read_manifest(self.bundle) if self.bundle else None
        if self.manifest:
            context = context or self.manifest.context
            check_within(source, self.manifest.context, context)
            if execution.approximates or execution.device not in (None, "cpu"):
                raise Refusal(f"--device, --kernels and --compile do not apply to {source}, which runs its program.")
        self.opened = open_checkpoint(source, context)
        self.opened.note_what_is_left_out()
        self.tokenizer, self.context = self.opened.tokenizer, self.opened.context
        if execution.approximates and self.opened.record and self.opened.record.rounds:
            raise Refusal(
                f"{source} rounds its activations as the phone does, which takes eager float32.\n"
                "Drop --kernels and --compile, or export with -qmode int4, int8 or fp8."
            )

    def size(self) -> int:
        """Bytes of a bundle's program, or else of the weights, once they are loaded."""
        if self.manifest and self.manifest.phone_file:
            return self.manifest.phone_file.bytes
        places = paths(self.opened.source)
        folder = self.opened.files.folder
        files = list(folder.iterdir()) if folder else [file for place in places for file in (place, *place.glob("*"))]
        sizes = (sum(file.stat().st_size for file in files if file.suffix == kind) for kind in WEIGHT_SUFFIXES)
        return next(filter(None, sizes), 0)

    @collective
    def start(self) -> Engine:
        """A bundle runs its program; anything else runs in PyTorch."""
        with stage("Loading"):
            if self.bundle and self.manifest:
                path, backend = bundle.host_program(self.bundle, self.manifest)
                return backend.engine(path)
            model = self.opened.load()
            engine = host_engine(model.decoder, self.execution)
            engine.drafts = model.drafts or engine.drafts
            return engine


@collective
@contextmanager
def running(execution: Execution) -> Iterator[None]:
    """What a command does around its models: join the other ranks, and explain a GPU that is too small."""
    try:
        with ranks.joined(execution.device):
            yield
    except torch.OutOfMemoryError as error:
        raise Refusal(
            "The GPU ran out of memory. Try --kernels packed, a shorter --max_seq_len, torchrun, or --device cpu."
        ) from error
