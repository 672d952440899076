"""Fits a chat into sequences of a given length, so that each answer is seen after its system prompt."""

from dataclasses import replace
from itertools import takewhile

from eval.data.documents import Chat, Document
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer

ANSWER_SHARE = 4  # however long the prompt is, the answer may take one part in this many


def for_model(document: Document, tokenizer: Tokenizer) -> Document:
    """A model with no chat template gets a question and its answer as plain text."""
    if isinstance(document, Chat) and document.as_text and not tokenizer.can_chat:
        return f"{document.as_text}\n\n"
    return document


def encode(chat: Chat, tokenizer: Tokenizer, ask: bool = False) -> list[int]:
    try:
        return tokenizer.encode_chat(chat.messages, ask=ask, tools=chat.tools)
    except Refusal as error:
        raise Refusal(f"{chat.where}: {error}") from error


def chat_sequences(chat: Chat, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    """The whole chat if it fits. Otherwise it is halved before a user's turn, and each half gets the system prompt."""
    ids = encode(chat, tokenizer)
    if len(ids) <= length:
        return [ids]
    roles = [message["role"] for message in chat.messages]
    system = list(takewhile(lambda message: message["role"] == "system", chat.messages))
    cuts = [at for at in range(len(system) + 1, len(roles)) if roles[at - 1 : at + 1] == ["assistant", "user"]]
    if cuts:
        cut = cuts[len(cuts) // 2]
        halves = chat.messages[:cut], system + chat.messages[cut:]
        return [ids for half in halves for ids in chat_sequences(replace(chat, messages=half), tokenizer, length)]
    if "assistant" not in roles[1:]:
        return [ids[:length]]
    prompt = encode(replace(chat, messages=chat.messages[: roles.index("assistant", 1)]), tokenizer, ask=True)
    return [shortened(ids, min(len(prompt), len(ids)), length)]


def shortened(ids: list[int], answer_start: int, length: int) -> list[int]:
    """One exchange loses the end of its answer and then, if need be, the middle of its prompt."""
    prompt, answer = ids[:answer_start], ids[answer_start:]
    answer = answer[: max(length - len(prompt), length // ANSWER_SHARE)]
    room = length - len(answer)
    opening = room // 2
    return prompt[:opening] + prompt[len(prompt) - (room - opening) :] + answer
