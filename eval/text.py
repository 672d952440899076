"""Cuts a file of text or chats into the windows that are scored."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path

from eval.data.chats import chat_sequences, for_model
from eval.data.documents import Chat, Document, read_documents
from eval.data.token_stream import stream_ids
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer

BUILT_IN = Path(__file__).with_name("check.txt")  # written for this project; never calibrated on


def check_readable(path: Path) -> None:
    """Refuse a bad file at once, before the model is read. A pipe can be read only once, so it waits."""
    if not path.is_fifo() and not sum(map(bool, read_documents(path))):
        raise too_little(path)


def too_little(path: Path) -> Refusal:
    return Refusal(f"{path} has too little text to score: it needs at least two tokens.")


def windows(tokenizer: Tokenizer, path: Path | None, length: int, limit: int | None = None) -> list[list[int]]:
    """The first `limit` windows of up to `length` tokens. The file is read no further than they need."""
    path = path or BUILT_IN
    return first_windows(tokenizer, read_documents(path), path, length, limit)


def first_windows(
    tokenizer: Tokenizer, documents: Iterable[Document], path: Path, length: int, limit: int | None
) -> list[list[int]]:
    """The same, of a file that is being read."""
    if length < 2:
        raise Refusal("--max_seq_len must be at least 2: a window's first token is not scored.")
    if limit is not None and limit < 1:
        raise Refusal("--limit must be at least 1.")
    cut = (window for window in all_windows(tokenizer, documents, length) if len(window) > 1)
    shared: dict[int, int] = {}  # one object for each id: a new one takes four times the room of its place in a list
    scored = [list(map(shared.setdefault, window, window, strict=True)) for window in islice(cut, limit)]
    if not scored:
        raise too_little(path)
    return scored


def all_windows(tokenizer: Tokenizer, documents: Iterable[Document], length: int) -> Iterator[list[int]]:
    """Text is cut into consecutive windows, each with BOS. A chat has windows of its own."""
    prefix = tokenizer.prefix
    for kind, run in groupby((for_model(document, tokenizer) for document in documents), type):
        if kind is Chat:
            for chat in run:
                assert isinstance(chat, Chat)
                yield from chat_sequences(chat, tokenizer, length)
        else:
            ids = stream_ids(map(str, run), tokenizer.encode)
            while window := list(islice(ids, length - len(prefix))):
                yield prefix + window
