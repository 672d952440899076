"""Reads the built-in calibration texts. A model wrote them for this project, and none of them is in a check text."""

import tomllib
from functools import cache
from pathlib import Path

from eval.data.chats import encode
from eval.data.documents import SEPARATOR, Chat, Document, flattened, read_documents
from export.calibration.mix import Form, Kind
from runtime.system.errors import Refusal
from runtime.system.files import read_text
from runtime.tokenizer.tokenizer import Tokenizer

FOLDER = Path(__file__).with_name("texts")


@cache
def lists(name: str) -> dict[str, list[str]]:
    """A file's "passages" and, for a language, its "questions"."""
    return tomllib.loads(read_text(FOLDER / f"{name}.toml"))


def as_model_takes(chat: Chat, tokenizer: Tokenizer) -> Document:
    """As plain text, if the model has no template, or one that refuses a system prompt or tools."""
    try:
        encode(chat, tokenizer)
    except Refusal:
        return flattened(chat) + SEPARATOR
    return chat


def documents(kind: Kind, tokenizer: Tokenizer) -> list[Document]:
    """None, for a kind that the model writes."""
    if kind.form is Form.CHATS:
        chats = read_documents(FOLDER / f"{kind.name}.jsonl")
        return [as_model_takes(chat, tokenizer) for chat in chats if isinstance(chat, Chat)]
    return list(lists(kind.name)["passages"]) if kind.form is Form.PASSAGES else []
