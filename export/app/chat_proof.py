"""Compiles a model's chat template into a `ChatForm`, and proves that against Jinja.

The proof compares the two on seeded random chats. A template can also act on certain words, so every string in
its source is tried in each role. A form that fails is not shipped: the app must then render the template itself.
"""

import random
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain, product

from jinja2 import Environment, TemplateError

from export.app.chat_form import DATE, ChatForm, Template, Turn, as_messages, chat_with, find_form, with_system
from runtime.system.errors import Refusal
from runtime.tokenizer.chat_template import TemplateOverLimit
from runtime.tokenizer.tokenizer import Tokenizer

Chat = tuple[str | None, list[Turn], str]  # a system message, the earlier turns, and the new message

TEXTS = (
    *("Hello", "What is 2 + 2?", "你好，世界。", "Ça va? 🙂", "Mixed CASE, 'quotes', \"more\" & <b>{{ x }}</b> \\n"),  # noqa: RUF001
    *(" spaces ", "\nlines\n\nand  more\r\n\n", "\t\u3000blanks\u00a0 \n", "A long one. " * 400),
)
TURNS = (0, 0, 0, 1, 1, 1, 1, 2, 2, 3, 5, 40)  # in each random chat
BLANK = ("", " ", "\n")
LONGEST_KEYWORD, MOST_KEYWORDS = 40, 400


@dataclass(frozen=True)
class CompiledTemplate:
    form: ChatForm | None
    chats: int = 0  # on which it gave Jinja's text
    limits: tuple[str, ...] = ()  # sentences on what it cannot do, or on why there is none


class Proof:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.template, self.chats = tokenizer, Template(tokenizer), 0

    def agrees(self, form: ChatForm, chat: Chat) -> bool:
        """The texts are first escaped, as the library escapes them."""
        (system, turns, message), tokenizer = chat, self.tokenizer
        turns = [(tokenizer.escape_message(said), tokenizer.escape_special(answer)) for said, answer in turns]
        chat = system and tokenizer.escape_special(system), turns, tokenizer.escape_message(message)
        try:
            same = form.render(*chat) == self.template.render(*chat)
        except TemplateOverLimit:
            raise
        except Refusal:  # some reject a message with no words. Any text for it is as good as another
            return not all(text.strip() for text in (message, *chain(*turns)))
        self.chats += same
        return same

    def require_random_chats(self, form: ChatForm, has_system: bool) -> None:
        rng = random.Random(0)
        thoughts = [f" Hm.{form.thinking_end}\n \n{text}" for text in TEXTS] if form.thinking_end else []
        for count, texts in product(TURNS, (TEXTS, TEXTS, (*TEXTS, *BLANK))):
            turns = [(rng.choice(texts), rng.choice([*texts, *thoughts])) for _ in range(count)]
            if not self.agrees(form, (rng.choice(TEXTS) if has_system else None, turns, rng.choice(texts))):
                raise Refusal("what it writes around a message depends on the message, or on its place in the chat")

    def keywords(self, form: ChatForm, role: str, words: Sequence[str]) -> tuple[str, ...]:
        """Those that make the template write something else, alone or inside that role's text."""

        def is_plain(word: str) -> bool:
            return all(self.agrees(form, chat_with(role, text)) for text in (word, f"a {word} b"))

        found = [word for word in words if not is_plain(word)]
        return tuple(word for word in found if not any(other in word for other in found if other != word))

    def require_dates(self, form: ChatForm) -> None:
        """A template may do more with a date than write it."""

        def dated() -> str:
            return re.sub(
                f"{DATE}(.*?){DATE}", lambda found: datetime.now().strftime(found[1]), form.render(None, [], "a")
            )

        if DATE in form.render(None, [], "a") or "strftime_now" in self.tokenizer.template():
            before, real, after = dated(), self.tokenizer.render_chat(as_messages(None, [], "a")), dated()
            if real not in (before, after):
                raise Refusal("it computes with the date")


def strings_in(template: str) -> Iterator[str]:
    with suppress(TemplateError):
        for _, kind, quoted in Environment().lex(template):
            if kind == "string" and len(quoted) <= LONGEST_KEYWORD:
                with suppress(UnicodeError):
                    yield quoted[1:-1].encode("ascii", "backslashreplace").decode("unicode-escape")


def compile_template(tokenizer: Tokenizer) -> CompiledTemplate:
    if not tokenizer.can_chat:
        return CompiledTemplate(None, limits=("This model has no chat template.",))
    proof = Proof(tokenizer)
    words = [word for word in dict.fromkeys(strings_in(tokenizer.template())) if word.strip()][:MOST_KEYWORDS]
    try:
        form = find_form(proof.template, tokenizer.markup_names)
        proof.require_random_chats(form, has_system=False)
        proof.require_dates(form)
        for role in ("user", "assistant"):
            if found := proof.keywords(form, role, words):
                raise Refusal(f"it acts on {found[0]!r} in the {role}'s text")
    except Refusal as reason:
        cause = str(reason).rstrip(".")
        return CompiledTemplate(None, limits=(f"The chat template could not be stored as data: {cause}.",))
    try:
        whole = with_system(form, proof.template)
        proof.require_random_chats(whole, has_system=True)
    except Refusal:
        return CompiledTemplate(
            form, proof.chats, ("It takes no system prompt: the template has no fixed place for one.",)
        )
    found = proof.keywords(whole, "system", words)
    limits = (f"It refuses a system prompt that holds {' or '.join(found)}.",) if found else ()
    return CompiledTemplate(replace(whole, system_keywords=found), proof.chats, limits)
