"""Opens any SOURCE as an engine with its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runtime import bundle, ranks
from runtime.checkpoint import record
from runtime.checkpoint.load import choose_context, load_model, open_checkpoint
from runtime.engine import Engine
from runtime.errors import Refusal
from runtime.execution import EXACT, Execution
from runtime.host import host_engine
from runtime.programs import open_program
from runtime.progress import stage
from runtime.source import Source


class Runnable:
    """A SOURCE whose tokenizer and context length are known, and whose weights are not yet loaded."""

    def __init__(self, source: Source, context: int | None = None, execution: Execution = EXACT) -> None:
        self.source, self.checkpoint, self.execution = source, open_checkpoint(source), execution
        folder = self.checkpoint.folder
        self.bundle = folder if folder and bundle.is_bundle(folder) else None
        fixed = bundle.read_manifest(self.bundle)["context"] if self.bundle else record.calibrated_context(folder)
        if fixed and context and context > fixed:  # static ranges hold no further
            raise Refusal(f"{source} was made for a context of {fixed}. Lower --max_seq_len, or export it again.")
        self.context: int = (context or fixed) if fixed else choose_context(self.checkpoint, context)
        self.tokenizer = self.checkpoint.tokenizer
        if self.bundle and (execution.approximates or execution.device not in (None, "cpu")):
            raise Refusal(f"A bundle runs its .pte, so --device, --kernels and --compile do not apply to {source}.")
        if execution.approximates and (fixed or record.read(folder).get("dynamic")):
            raise Refusal(
                f"{source} rounds its activations as the phone does, which takes eager float32.\n"
                "Drop --kernels and --compile, or export with -qmode int4, int8 or fp8."
            )

    def start(self) -> Engine:
        """A bundle runs its `.pte`; anything else runs in PyTorch."""
        with stage("Loading"):
            if self.bundle:
                return open_program(
                    bundle.host_program(self.bundle), bundle.read_manifest(self.bundle)["target"]["backend"]
                )
            decoder = load_model(self.source, self.context, self.checkpoint).decoder
            return host_engine(decoder, self.execution)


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
