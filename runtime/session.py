"""Opens any SOURCE as an engine with its tokenizer."""

from runtime import bundle
from runtime.checkpoint import record
from runtime.checkpoint.load import choose_context, load_model, open_checkpoint
from runtime.engine import EagerEngine, Engine
from runtime.errors import Refusal
from runtime.layers import densify
from runtime.programs import open_program
from runtime.progress import stage
from runtime.source import Source


class Runnable:
    """A SOURCE whose tokenizer and context length are known, and whose weights are not yet loaded."""

    def __init__(self, source: Source, context: int | None = None) -> None:
        self.source, self.checkpoint = source, open_checkpoint(source)
        folder = self.checkpoint.folder
        self.bundle = folder if folder and bundle.is_bundle(folder) else None
        fixed = bundle.read_manifest(self.bundle)["context"] if self.bundle else record.calibrated_context(folder)
        if fixed and context and context > fixed:  # static ranges hold no further
            raise Refusal(f"{source} was made for a context of {fixed}. Lower --max_seq_len, or export it again.")
        self.context: int = (context or fixed) if fixed else choose_context(self.checkpoint, context)
        self.tokenizer = self.checkpoint.tokenizer

    def start(self) -> Engine:
        """A bundle runs its `.pte`; anything else runs in eager mode."""
        with stage("Loading"):
            if self.bundle:
                return open_program(bundle.host_program(self.bundle), bundle.read_manifest(self.bundle))
            decoder = load_model(self.source, self.context, self.checkpoint).decoder
            densify(decoder)
            return EagerEngine(decoder)
