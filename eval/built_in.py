"""The built-in check texts: one for each language, and one for each kind of text.

They were written by a model for this project, and are never calibrated on.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from eval.data.chats import chat_sequences, encode
from eval.data.documents import Chat, parse_record
from eval.languages import ENGLISH
from eval.text import BUILT_IN
from runtime.system.errors import Refusal
from runtime.tokenizer.chat_template import TemplateOverLimit
from runtime.tokenizer.tokenizer import Message, Tokenizer

FOLDER = Path(__file__).with_name("texts")

# The files of the kinds of text, and what a person calls each.
KINDS = {
    "chat.json": "a long chat",
    "tools.json": "tool calls and JSON",
    "arithmetic.txt": "arithmetic",
    "code.txt": "code",
}
OPENING_TOKENS = 128  # read of a text that is not gated
CHAT_OPENING_TOKENS = 256  # a system prompt and its tools take the first half
LONGEST_TOKEN = 8  # characters, on average over an opening; no more than that is tokenized


def language_file(code: str) -> Path:
    return BUILT_IN if code == ENGLISH else FOLDER / f"{code}.txt"


def opening(tokenizer: Tokenizer, path: Path, context: int) -> list[int]:
    """The start of a built-in text, as one window. It is empty if the tokenizer cannot write that text."""
    text, tokens = path.read_text(encoding="utf-8"), OPENING_TOKENS
    if path.suffix == ".json":
        chat, tokens = parse_record(json.loads(text), path.name), CHAT_OPENING_TOKENS
        assert isinstance(chat, Chat)
        if window := in_template(chat, tokenizer, min(tokens, context)):
            return window
        text = transcript(chat)
    try:
        ids = tokenizer.encode(text[: tokens * LONGEST_TOKEN])
    except Exception:  # the Rust library raises a bare one where a character has no token, not even "unknown"
        return []
    window = (tokenizer.prefix + ids)[: min(tokens, context)]
    return window if len(window) > 1 else []


def in_template(chat: Chat, tokenizer: Tokenizer, length: int) -> list[int] | None:
    """The chat's first window, in the first of its forms that the model's template writes out whole."""
    for form in forms(chat) if tokenizer.can_chat else ():
        try:
            written = tokenizer.render_chat(form.messages, ask=False, tools=form.tools)
            if all(words in written for words in landmarks(chat)):
                ids = encode(form, tokenizer)
                # Where the tools' descriptions alone fill the window, their middle makes room for the first call.
                return chat_sequences(form, tokenizer, length)[0] if form.tools else ids[:length]
        except TemplateOverLimit:
            break
        except Refusal:
            continue
    return None


def forms(chat: Chat) -> Iterator[Chat]:
    """The chat as it is, and then in forms that ask less and less of a template."""
    yield chat
    if chat.tools:
        chat = with_tools_as_text(chat)
        yield chat
    system, first, *rest = chat.messages
    yield replace(chat, messages=[first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest])


def landmarks(chat: Chat) -> Iterator[str]:
    """Words that show that a template has not silently left out the system prompt, the tools or the calls."""
    yield chat.messages[0]["content"]
    for tool in chat.tools or ():
        yield tool["function"]["description"]
    for message in chat.messages:
        for call in message.get("tool_calls", ()):
            yield from (value for value in call["function"]["arguments"].values() if isinstance(value, str))


def with_tools_as_text(chat: Chat) -> Chat:
    """The tools go into the system prompt, a call becomes an answer in JSON, and its result a turn of the user's."""

    def as_text(message: Message) -> Message:
        parts = [message["content"], *(json.dumps(call["function"]) for call in message.get("tool_calls", ()))]
        if message["role"] == "system":
            parts += [json.dumps(tool["function"]) for tool in chat.tools or ()]
        role = "user" if message["role"] == "tool" else message["role"]
        return {"role": role, "content": "\n".join(filter(None, parts))}

    return Chat([as_text(message) for message in chat.messages])


def transcript(chat: Chat) -> str:
    """The chat as plain text, for a model with no template that takes it."""
    messages = with_tools_as_text(chat).messages
    return "\n\n".join(f"{message['role'].capitalize()}: {message['content']}" for message in messages)
