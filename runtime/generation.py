"""Generates text from any engine."""

from collections.abc import Iterable, Iterator, Sequence

from runtime.engine import PIECE, Engine
from runtime.errors import Refusal
from runtime.tokenizer import Tokenizer


def generate(engine: Engine, tokenizer: Tokenizer, prompt: Sequence[int], limit: int) -> Iterator[int]:
    """Greedy tokens after the prompt, until a stop token, `limit` of them, or a full context."""
    if not prompt:
        raise Refusal("The prompt is empty.")
    if engine.position + len(prompt) > engine.context:
        raise Refusal(f"The prompt has {len(prompt)} tokens, but the context holds {engine.context}. Shorten it.")
    for start in range(0, len(prompt), PIECE):
        logits = engine.feed(prompt[start : start + PIECE])
    for count in range(1, limit + 1):
        token = int(logits[-1, : len(tokenizer)].argmax())
        if token in tokenizer.stop_ids:
            return
        yield token
        if count == limit or engine.position == engine.context:
            return
        logits = engine.feed([token])


def stream(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text as it becomes final: a character that spans tokens is held back until it is whole."""
    from tokenizers.decoders import DecodeStream

    decoder = DecodeStream(list(prompt), skip_special_tokens=True)
    return filter(None, (decoder.step(tokenizer.backend.backend_tokenizer, token) for token in tokens))
