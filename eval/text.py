"""Cuts a text into the windows that are scored."""

from pathlib import Path

from runtime.errors import Refusal
from runtime.files import read_text
from runtime.tokenizer import Tokenizer

BUILT_IN = Path(__file__).with_name("check.txt")  # written for this project; never calibrated on


def check_readable(path: Path) -> None:
    """Refuse a bad file at once, before the model is read."""
    read_text(path)


def windows(tokenizer: Tokenizer, path: Path | None, length: int, limit: int | None = None) -> list[list[int]]:
    """Consecutive windows of `length` tokens, BOS included. The last may be shorter."""
    if length < 2:
        raise Refusal("--max_seq_len must be at least 2: a window's first token is not scored.")
    ids, prefix = tokenizer.encode(read_text(path or BUILT_IN)), tokenizer.prefix
    stride = length - len(prefix)
    cut = [prefix + ids[start : start + stride] for start in range(0, len(ids), stride)[:limit]]
    scored = [window for window in cut if len(window) > 1]
    if not scored:
        raise Refusal(f"{path} has too little text to score: it needs at least two tokens.")
    return scored
