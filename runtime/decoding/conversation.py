"""Turns text into prompts and answers, and keeps the turns of a chat. `runtime/library/chat.cpp` has the same rules."""

from collections.abc import Iterator, Sequence

from runtime.decoding.loop import DEFAULT, Decoding, check_prompt, generate, stream
from runtime.engines.engine import Engine
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Message, Tokenizer

ANSWER_SHARE = 4  # before an answer starts, turns are dropped until it has 1 / this of the context


class Conversation:
    """With `chat`, each text is a turn in the model's template. Without, each is continued by itself.

    A chat goes on past the context: its oldest turns are dropped, and its system message stays.
    """

    def __init__(self, tokenizer: Tokenizer, context: int, chat: bool, system: str | None = None) -> None:
        self.tokenizer, self.context, self.chat = tokenizer, context, chat
        self.system = [{"role": "system", "content": tokenizer.escape_special(system)}] if system else []
        self.turns: list[Message] = []  # each message, and then its answer
        # Of the latest answer:
        self.answer: list[int] = []
        self.reused = self.read = 0  # tokens of its prompt that the cache had, and that it lacked
        self.dropped = 0  # turns that made room for it

    def encode(self, text: str, turns: Sequence[Message]) -> list[int]:
        if self.chat:
            return self.tokenizer.encode_chat([*self.system, *turns, {"role": "user", "content": text}])
        return self.tokenizer.prefix + self.tokenizer.encode(text)

    def prompt(self, text: str) -> list[int]:
        """With no earlier turn. A text that cannot be answered even so is refused."""
        try:
            "".join([text, *(message["content"] for message in self.system)]).encode()
        except UnicodeEncodeError as error:
            raise Refusal("The prompt is not valid UTF-8. Check the terminal's encoding.") from error
        check_prompt(prompt := self.encode(text, []), self.context)
        return prompt

    def make_room(self, text: str, limit: int) -> list[int]:
        """The prompt, without the oldest turns that must go.

        All that follows a dropped turn is read again. So that the next few turns need not be, more go at once.
        """
        share = self.context // ANSWER_SHARE
        room, spare = len(self.answer) + min(share, limit - len(self.answer)), 0
        while len(prompt := self.encode(text, self.turns)) + room + spare > self.context and self.turns:
            del self.turns[:2]
            self.dropped += 1
            spare = share if len(self.turns) > 2 else 0  # the latest turn goes only if it must
        return prompt

    def reply(self, engine: Engine, text: str, limit: int, decoding: Decoding = DEFAULT) -> Iterator[str]:
        """A template may rewrite earlier turns, so the cache is kept as far as the tokens agree, and no further."""
        self.prompt(text)
        self.answer, self.dropped = [], 0

        def tokens(prompt: list[int]) -> Iterator[int]:
            unread = engine.reuse(prompt + self.answer)
            self.reused = min(engine.position, len(prompt))
            self.read = len(prompt) - self.reused
            for token in generate(engine, self.tokenizer, unread, limit - len(self.answer), decoding):
                self.answer.append(token)
                yield token
            if self.is_full and self.turns and len(self.answer) < limit:
                yield from tokens(self.make_room(text, limit))

        first, said = self.make_room(text, limit), ""
        # Decoded whole, a run of byte tokens that ends in half a character would lose its whole characters too.
        for piece in stream(self.tokenizer, first, tokens(first)):
            said += piece
            yield piece
        said = self.tokenizer.escape_special(said.removeprefix(" ") if self.tokenizer.drops_first_space else said)
        if self.chat and said:  # some templates reject an empty answer
            self.turns += [{"role": "user", "content": text}, {"role": "assistant", "content": said}]

    @property
    def is_full(self) -> bool:
        """Whether the latest answer ran into the end of the context."""
        return self.reused + self.read + len(self.answer) > self.context
