"""Opens models by name and scores them on a text."""

from contextlib import ExitStack
from pathlib import Path

from eval.metrics import Score, score
from eval.text import windows
from runtime.checkpoint.source import locate
from runtime.errors import Refusal
from runtime.progress import stage
from runtime.session import open_source, resolve_context
from runtime.tokenizer import load_tokenizer


def evaluate(
    source: str,
    text: Path | None = None,
    max_seq_len: int | None = None,
    limit: int | None = None,
    reference: str | None = None,
) -> Score:
    length = resolve_context(source, max_seq_len)
    if length < 2:
        raise Refusal("--max_seq_len must be at least 2: a window's first token is not scored.")
    tokenizer = load_tokenizer(locate(source, weights=False))
    cut = windows(tokenizer, text, length, limit)
    with ExitStack() as stack:
        expected = None
        if reference:
            expected, other = stack.enter_context(open_source(reference, length))
            if other.backend.get_vocab() != tokenizer.backend.get_vocab():
                raise Refusal(
                    f"{source} and {reference} have different vocabularies, so KL between them has no meaning."
                )
        engine, _ = stack.enter_context(open_source(source, length))
        with stage("Scoring"):
            return score(engine, cut, expected, len(tokenizer))
