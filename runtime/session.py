"""Opens any SOURCE as an engine with its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager

from runtime import bundle
from runtime.checkpoint import record
from runtime.checkpoint.load import load_config, load_model
from runtime.checkpoint.source import locate
from runtime.defaults import CONTEXT
from runtime.engine import EagerEngine, Engine
from runtime.errors import Refusal
from runtime.progress import stage
from runtime.qnn.engine import QnnEngine
from runtime.tokenizer import Tokenizer, load_tokenizer


def resolve_context(source: str, wanted: int | None) -> int:
    """The context length to run with: a model with static ranges has its own, and cannot go past it."""
    folder = locate(source, weights=False)
    if bundle.is_bundle(folder):
        fixed = bundle.read_manifest(folder)["context"]
    elif (fixed := record.calibrated_context(folder)) is None:
        return wanted or min(CONTEXT, load_config(folder).max_positions)
    if wanted and wanted > fixed:
        raise Refusal(f"{source} was made for a context of {fixed}. Lower --max_seq_len, or export it again.")
    return wanted or fixed


@contextmanager
def open_source(source: str, context: int | None = None) -> Iterator[tuple[Engine, Tokenizer]]:
    """A bundle runs its `.pte`; a hub id or a checkpoint folder runs in eager mode."""
    folder, context = locate(source, weights=False), resolve_context(source, context)
    engine: Engine
    with stage("Loading"):
        if bundle.is_bundle(folder):
            tokenizer, engine = load_tokenizer(folder), QnnEngine(bundle.host_program(folder))
        else:
            model = load_model(source, context)
            tokenizer, engine = model.tokenizer, EagerEngine(model.decoder)
    with engine:
        yield engine, tokenizer
