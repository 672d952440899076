"""What the chat check asks a model: the built-in questions, or turns of the user's own conversations."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile, zip_longest

from eval.data.chats import ANSWER_SHARE, shortened
from eval.data.documents import Chat
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Tokenizer

# Written for this project; never calibrated on.
QUESTIONS = (
    "Why does ice float on water?",
    "Suggest a name for a bakery, and say why.",
    "How do I remove a coffee stain from a shirt?",
    "Write a limerick about a forgetful owl.",
    "What is the difference between a lake and a pond?",
    "Show me a shell command that finds large files.",
)
ANSWER_TOKENS = 48


@dataclass(frozen=True)
class Question:
    label: str  # a built-in question itself; for the user's, only where it stands, since their words are private
    prompt: list[int]  # up to where the answer starts


def built_in_questions(tokenizer: Tokenizer, context: int) -> list[Question]:
    """Those that fit the context."""

    def prompt(question: str) -> list[int]:
        if tokenizer.can_chat:
            return tokenizer.encode_chat([{"role": "user", "content": question}])
        return tokenizer.prefix + tokenizer.encode(f"Question: {question}\nAnswer:")

    asked = [Question(question, prompt(question)) for question in QUESTIONS]
    return [question for question in asked if len(question.prompt) < context]


def users_questions(files: Sequence[tuple[str, list[Chat]]], tokenizer: Tokenizer, context: int) -> list[Question]:
    """As many as there are built-in ones, spread over the named files, and within each over its chats."""
    room = context - min(ANSWER_TOKENS, context // ANSWER_SHARE)

    def of_chat(chat: Chat, place: str) -> Iterator[Question]:
        """The last turn comes first, since it has the most before it."""
        for turn in reversed(range(len(chat.messages))):
            if chat.messages[turn]["role"] == "user" and (prompt := prompt_at(chat, turn, tokenizer, room)):
                yield Question(f"message {turn + 1} of {place}", prompt)

    by_file = [
        in_turn([of_chat(chat, f"chat {number} in {name}") for number, chat in enumerate(chats, 1)])
        for name, chats in files
    ]
    return list(islice(in_turn(by_file), max(len(QUESTIONS), len(files))))


def in_turn[T](sources: Iterable[Iterator[T]]) -> Iterator[T]:
    """The first item of each source, then the second of each, and so on."""
    return (item for item in chain.from_iterable(zip_longest(*sources)) if item is not None)


def prompt_at(chat: Chat, turn: int, tokenizer: Tokenizer, room: int) -> list[int] | None:
    """The chat up to this turn of the user's, in at most `room` tokens. None if the template will not end there.

    One that is too long loses its earliest exchanges, half of them at a time, and then its middle.
    """
    system = list(takewhile(lambda message: message["role"] == "system", chat.messages))
    starts = [len(system), *(at for at in range(len(system) + 1, turn + 1) if chat.messages[at]["role"] == "user")]
    while True:
        try:
            prompt = tokenizer.encode_chat(system + chat.messages[starts[0] : turn + 1], tools=chat.tools)
        except Refusal:
            return None
        if len(prompt) <= room:
            return prompt
        if len(starts) == 1:
            return shortened(prompt, len(prompt), room)
        starts = starts[len(starts) // 2 :]
