"""Turns text into prompts and answers, and keeps the messages of a chat."""

from collections.abc import Iterator

from runtime.decoding.loop import DEFAULT, Decoding, check_prompt, generate, stream
from runtime.engines.engine import Engine
from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Message, Tokenizer


class Conversation:
    """With `chat`, each text is a turn in the model's template. Without, each is continued by itself."""

    def __init__(self, tokenizer: Tokenizer, context: int, chat: bool, system: str | None = None) -> None:
        self.tokenizer, self.context, self.chat = tokenizer, context, chat
        self.messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self.answer: list[int] = []
        self.reused = self.read = 0  # tokens of the latest prompt that the cache had, and that it lacked

    def prompt(self, text: str) -> list[int]:
        messages = [*self.messages, {"role": "user", "content": text}]
        try:
            "".join(message["content"] for message in messages).encode()
        except UnicodeEncodeError as error:
            raise Refusal("The prompt is not valid UTF-8. Check the terminal's encoding.") from error
        tokenizer = self.tokenizer
        prompt = tokenizer.encode_chat(messages) if self.chat else tokenizer.prefix + tokenizer.encode(text)
        if len(prompt) > self.context and any(message["role"] == "assistant" for message in messages):
            raise Refusal(
                f"The context is full: this chat now has {len(prompt)} tokens, and it holds {self.context}.\n"
                "Start a new chat, or use a longer --max_seq_len."
            )
        check_prompt(prompt, self.context)
        return prompt

    def reply(self, engine: Engine, text: str, limit: int, decoding: Decoding = DEFAULT) -> Iterator[str]:
        """A template may rewrite earlier turns, so the cache is kept as far as the tokens agree, and no further."""
        prompt = self.prompt(text)
        unread = engine.reuse(prompt)
        self.reused, self.read, self.answer = engine.position, len(unread), []

        def tokens() -> Iterator[int]:
            for token in generate(engine, self.tokenizer, unread, limit, decoding):
                self.answer.append(token)
                yield token

        yield from stream(self.tokenizer, prompt, tokens())
        if self.chat:
            said = self.tokenizer.decode(self.answer)
            self.messages += [{"role": "user", "content": text}, {"role": "assistant", "content": said}]

    @property
    def is_full(self) -> bool:
        """Whether the latest answer ran into the end of the context."""
        return self.reused + self.read + len(self.answer) > self.context
