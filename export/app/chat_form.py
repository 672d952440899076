"""A chat template as data, which a phone follows with no Jinja. `runtime/library/chat_form.cpp` is that side.

A chat of two turns and a new message is written as

    opening                                        or   before_system SYSTEM after_system
    MESSAGE before_answer ANSWER after_answer
    MESSAGE before_answer ANSWER after_answer
    MESSAGE ask

The parts are kept as text, and the whole is then encoded. Stored ids would be wrong wherever a token spans the edge of
a message, as one does after Mistral's "[INST] ", or when a message starts with a line break.

The form is found by rendering chats whose messages are plain words, and looking at what stands around those.
"""

import sys
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property

from runtime.system.errors import Refusal
from runtime.tokenizer.tokenizer import Message, Tokenizer

DATE = "\ufdd2"  # a noncharacter. It stands before and after a format for strftime, which the phone fills in
SYSTEM, MESSAGE, ANSWER, LAST = "Zq1x", "Zq2x", "Zq3x", "Zq4x"  # words that no template holds

Turn = tuple[str, str]  # a message and its answer


@dataclass(frozen=True)
class Strip:
    """The characters that the template takes off each end of a text."""

    left: tuple[str, ...] = ()
    right: tuple[str, ...] = ()

    def __call__(self, text: str) -> str:
        return text.lstrip("".join(self.left)).rstrip("".join(self.right))


@dataclass(frozen=True, kw_only=True)
class ChatForm:
    opening: str
    before_answer: str
    after_answer: str
    ask: str
    before_system: str | None = None  # None if the template has no fixed place for a system message
    after_system: str = ""
    system_keywords: tuple[str, ...] = ()  # words on which the template acts there, such as /no_think
    thinking_end: str | None = None  # an earlier answer is cut up to the last of these, such as </think>
    strips: dict[str, Strip]  # for each role, and "after_thinking"

    def as_remembered(self, answer: str) -> str:
        text = self.strips["assistant"](answer)
        if self.thinking_end and self.thinking_end in text:
            return self.strips["after_thinking"](text.rpartition(self.thinking_end)[2])
        return text

    def render(self, system: str | None, turns: Sequence[Turn], message: str) -> str:
        user = self.strips["user"]
        text = f"{self.before_system}{self.strips['system'](system)}{self.after_system}" if system else self.opening
        for earlier, answer in turns:
            text += user(earlier) + self.before_answer + self.as_remembered(answer) + self.after_answer
        return text + user(message) + self.ask


def as_messages(system: str | None, turns: Sequence[Turn], message: str) -> list[Message]:
    roles = [("system", system)] if system else []
    roles += [pair for turn in turns for pair in zip(("user", "assistant"), turn, strict=True)]
    return [{"role": role, "content": text} for role, text in [*roles, ("user", message)]]


@dataclass(frozen=True)
class Template:
    """The model's own, run by Jinja, with each date left as its format."""

    tokenizer: Tokenizer

    @cached_property
    def dateless(self) -> Tokenizer:
        backend, macro = copy(self.tokenizer.backend), f"{{% macro strftime_now(form) %}}{DATE}{{{{ form }}}}{DATE}"
        backend.chat_template = f"{macro}{{% endmacro %}}\n{self.tokenizer.template()}"
        return replace(self.tokenizer, backend=backend)

    def render(self, system: str | None, turns: Sequence[Turn], message: str) -> str:
        return self.dateless.render_chat(as_messages(system, turns, message))

    def with_text(self, role: str, text: str) -> str:
        """A chat in which that role says `text`."""
        return self.render(*chat_with(role, text))


def chat_with(role: str, text: str) -> tuple[str | None, list[Turn], str]:
    turn = (text if role == "user" else MESSAGE, text if role == "assistant" else ANSWER)
    return text if role == "system" else None, [turn], LAST


@cache
def blanks() -> list[str]:
    """What Jinja's `trim` takes off."""
    return [character for character in map(chr, range(sys.maxunicode + 1)) if character.isspace()]


def around(text: str, *words: str) -> list[str]:
    """The text before, between and after the words, each of which must stand once, in this order."""
    parts, rest = [], text
    for word in words:
        if text.count(word) != 1 or word not in rest:
            raise Refusal("it does not write each message once, in order")
        before, _, rest = rest.partition(word)
        parts.append(before)
    return [*parts, rest]


def find_strip(template: Template, role: str, lead: str = "") -> Strip:
    """A character is taken off if the chat is the same with it as without. `lead` comes before it in the text."""
    plain = template.with_text(role, f"{lead}word")
    left = [blank for blank in blanks() if template.with_text(role, f"{lead}{blank}word") == plain]
    right = [blank for blank in blanks() if template.with_text(role, f"{lead}word{blank}") == plain]
    return Strip(tuple(left), tuple(right))


def find_form(template: Template, markup: Sequence[str]) -> ChatForm:
    """For chats with no system message. `markup` is what might end an answer's thinking."""
    opening, before_answer, after_answer, ask = around(
        template.render(None, [(MESSAGE, ANSWER)], LAST), MESSAGE, ANSWER, LAST
    )
    thinking_end = next((name for name in markup if ANSWER not in template.with_text("assistant", ANSWER + name)), None)
    strips = {role: find_strip(template, role) for role in ("user", "assistant")}
    if thinking_end:
        strips["after_thinking"] = find_strip(template, "assistant", ANSWER + thinking_end)
    return ChatForm(
        opening=opening,
        before_answer=before_answer,
        after_answer=after_answer,
        ask=ask,
        thinking_end=thinking_end,
        strips=strips,
    )


def with_system(form: ChatForm, template: Template) -> ChatForm:
    before, after, _ = around(template.render(SYSTEM, [], LAST), SYSTEM, LAST)
    strips = form.strips | {"system": find_strip(template, "system")}
    return replace(form, before_system=before, after_system=after, strips=strips)
