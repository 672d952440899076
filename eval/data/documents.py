"""Makes texts and chats of a user's data file, whichever of the usual forms its records have."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eval.data.files import Record, read_data
from runtime.system.errors import Refusal

MAX_CHAT = 2**21  # characters, which is several times the longest context; a chat is tokenized whole
SEPARATOR = "\n\n"  # between two records' texts
CHAT_KEYS = ("messages", "conversations", "conversation")
QUESTION_KEYS = ("instruction", "prompt", "question")
DETAIL_KEYS = ("input", "context")  # what the question is about, as in Alpaca
ANSWER_KEYS = ("output", "completion", "response", "answer")
SYSTEM_KEYS = ("system", "system_prompt")
TOOL_KEYS = ("tools", "functions")
KEYS = frozenset(("text", "history", *SYSTEM_KEYS, *TOOL_KEYS, *CHAT_KEYS, *QUESTION_KEYS, *DETAIL_KEYS, *ANSWER_KEYS))
# ShareGPT's and OpenAI's names for the roles that chat templates know.
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # as Transformers' chat templates take them
    tools: list[dict[str, Any]] | None = None
    as_text: str | None = None  # of a question and its answer, for a model with no template
    where: str = field(default="The chat", compare=False, repr=False)


Document = str | Chat


class BadRecord(Exception):
    """Its message goes on from the record's place, as in "data.jsonl, line 3 ..."."""


def read_documents(path: Path) -> Iterator[Document]:
    """Chats and text, in the file's order. Consecutive strings are pieces of one text."""
    after_text = False
    for item in read_data(path, KEYS):
        if isinstance(item, str):
            yield item
            continue
        document = document_of(item)
        if isinstance(document, str) and not document.strip():
            continue
        if isinstance(document, str) and after_text:
            yield SEPARATOR
        yield document
        after_text = isinstance(document, str)


def document_of(record: Record) -> Document:
    try:
        document = parse_record(record.value, record.where)
        text = document if isinstance(document, str) else flattened(document)
        text.encode()
    except BadRecord as error:
        raise Refusal(f"{record.where} {error}") from error
    except UnicodeEncodeError as error:
        half = json.dumps(error.object[error.start])
        raise Refusal(f"{record.where} holds {half}, which is half of a character. Remove it.") from error
    if isinstance(document, Chat) and len(text) > MAX_CHAT:
        raise Refusal(f"{record.where} is a chat past the limit of {MAX_CHAT:,} characters. Split or remove it.")
    return document


def flattened(chat: Chat) -> str:
    """All that a chat holds, as one string."""
    return json.dumps([chat.messages, chat.tools], ensure_ascii=False, default=str)


def parse_record(value: Any, where: str) -> Document:
    if isinstance(value, list):
        value = {"messages": value}
    elif not isinstance(value, dict):
        value = {"text": value}
    value = {key.lower(): item for key, item in value.items()}
    # A table has a cell for every column, so an empty one stands for an absent key.
    fields = {key: item for key, item in value.items() if key in KEYS and item not in (None, "", [])}
    turns, question, answer = (first_of(fields, keys) for keys in (CHAT_KEYS, QUESTION_KEYS, ANSWER_KEYS))
    if turns is not None:
        return chat_of(decoded(turns), fields, where)
    if "text" in fields:
        return text_of(fields["text"])
    if is_messages(question):  # a prompt as messages, whose completion may be either
        reply = (
            [{"role": "assistant", "content": answer_text(answer)}] if answer and not is_messages(answer) else answer
        )
        return chat_of(question + (reply or []), fields, where)
    if value.keys() & {*QUESTION_KEYS, *DETAIL_KEYS} and value.keys() & set(ANSWER_KEYS):
        asked, answered = question_text(fields), answer_text(answer)
        if not asked:
            return answered
        turns = [*earlier_turns(fields), {"role": "user", "content": asked}]
        turns += [{"role": "assistant", "content": answered}] if answered else []
        joint = "" if "completion" in fields else SEPARATOR  # a completion goes straight on from its prompt
        return chat_of(turns, fields, where, asked + joint + answered)
    if value.keys() & {"text", *CHAT_KEYS}:
        return ""
    raise BadRecord(
        "must be a record with text, messages, conversations, instruction and output, or prompt and completion. "
        f"Its keys are {json.dumps(list(value))[:80]}."
    )


def is_messages(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value)


def question_text(fields: dict[str, Any]) -> str:
    """Every part of it, once. Some sets have a `prompt` that holds the other parts."""
    parts = list(dict.fromkeys(text_of(fields[key]) for key in (*QUESTION_KEYS, *DETAIL_KEYS) if key in fields))
    prompt = text_of(fields.get("prompt"))
    return SEPARATOR.join(part for part in parts if part == prompt or part not in prompt)


def answer_text(answer: Any) -> str:
    """A sum's may be a number."""
    return json.dumps(answer) if isinstance(answer, int | float) else text_of(answer)


def earlier_turns(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Alpaca's `history` is a list of questions, each with its answer."""
    history = decoded(fields.get("history", []))
    if is_messages(history):
        return history
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRecord("must give its history as a list of [question, answer] pairs.")
    roles = "user", "assistant"
    return [{"role": role, "content": said} for pair in history for role, said in zip(roles, pair, strict=True)]


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if key in fields), None)


def decoded(value: Any) -> Any:
    """Tables, and OpenAI's tool arguments, keep JSON in a string. A string that is not JSON stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError, RecursionError:
        return value


def objects(value: Any, what: str) -> list[dict[str, Any]]:
    items = list(map(decoded, value)) if isinstance(value, list) else None
    if items is None or not all(isinstance(item, dict) for item in items):
        raise BadRecord(f"must give {what} as a JSON list of objects.")
    return items


def text_of(content: Any) -> str:
    """A string, or OpenAI's list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BadRecord(f"has {json.dumps(content, default=str)[:40]} where a string must be.")
    parts = [part.get("text") if isinstance(part, dict) else part for part in content]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise BadRecord("has content that is not text, such as an image. Remove that part.")
    return "\n".join(texts)


def chat_of(turns: Any, fields: dict[str, Any], where: str, as_text: str | None = None) -> Document:
    messages = [message_of(turn) for turn in objects(turns, "its messages")]
    if not messages:
        return ""
    if (system := first_of(fields, SYSTEM_KEYS)) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": text_of(system)})
    tools = objects(decoded(first_of(fields, TOOL_KEYS)) or [], "its tools")
    return Chat(messages, list(map(as_function, tools)) or None, as_text, where)


def as_function(item: dict[str, Any]) -> dict[str, Any]:
    """Older files give a tool or a call bare, and templates expect it under `function`."""
    return item if "function" in item else {"type": "function", "function": item}


def message_of(turn: dict[str, Any]) -> dict[str, Any]:
    """Other keys, such as `name` and `tool_call_id`, are left for the template."""
    rest = {key: value for key, value in turn.items() if value is not None}
    role = rest.pop("role", None) or rest.pop("from", None)
    content = rest.pop("content") if "content" in rest else rest.pop("value", None)
    calls = rest.pop("tool_calls", None) or ([rest.pop("function_call")] if "function_call" in rest else [])
    if not isinstance(role, str) or not (calls or "content" in turn or "value" in turn):
        raise BadRecord('must give each message as {"role": ..., "content": ...} or {"from": ..., "value": ...}.')
    role = role.strip().lower()
    if role == "function_call":  # ShareGPT's turn for a call, whose value is JSON
        call = decoded(content)
        role, content, calls = "assistant", None, call if isinstance(call, list) else [call]
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if ROLES.get(role, role) == "tool" and not (is_parts or content is None or isinstance(content, str)):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = {"role": ROLES.get(role, role), "content": text_of(content), **rest}
    if calls:
        message["tool_calls"] = [tool_call_of(call) for call in objects(decoded(calls), "tool_calls")]
    return message


def tool_call_of(call: dict[str, Any]) -> dict[str, Any]:
    """Templates write the arguments as JSON themselves, so they must get an object."""
    call = as_function(call)
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRecord("has a tool call that names no function.")
    return call | {"function": function | {"arguments": decoded(function.get("arguments") or {})}}
