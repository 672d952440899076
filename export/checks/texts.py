"""Chooses and tokenizes all that the eager check reads, so that a bad text is refused before any weight is solved."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from eval import built_in
from eval.data.documents import Chat, read_documents
from eval.languages import ENGLISH, LANGUAGES
from eval.questions import ANSWER_TOKENS, Question, built_in_questions, users_questions
from eval.text import first_windows, windows
from export.recipe.settings import CheckOptions
from export.workspace.steps import file_digest
from runtime.checkpoint.digests import digest
from runtime.records.scores import Kind, Subject
from runtime.system.errors import Refusal
from runtime.system.privacy import last_name
from runtime.tokenizer.tokenizer import Tokenizer

SEARCHED_DOCUMENTS = 32  # at the start of each file, for conversations to answer


@dataclass(frozen=True)
class CheckText:
    on: Subject
    windows: list[list[int]]
    is_partial: bool  # some of the text may have been left out

    @property
    def tokens(self) -> int:
        """How many are scored."""
        return sum(len(window) - 1 for window in self.windows)


@dataclass(frozen=True)
class CheckTexts:
    gated: list[CheckText]  # the user's texts, or else the English one; then the named languages
    openings: list[CheckText]  # of every other built-in text, in one window each
    asked_for: list[CheckText]  # those of the gated that the user named
    questions: list[Question]
    conversations: str | None  # a digest of the user's files that the questions are from, if they are

    @property
    def longest(self) -> int:
        """The most tokens that a model holds at once."""
        lengths = [len(window) for text in (*self.gated, *self.openings) for window in text.windows]
        return max(lengths + [len(question.prompt) + ANSWER_TOKENS for question in self.questions])


def language(code: str) -> Subject:
    return Subject(Kind.LANGUAGE, code, LANGUAGES[code])


def choose_texts(tokenizer: Tokenizer, context: int, options: CheckOptions) -> CheckTexts:
    files = [
        users_text(path, name, tokenizer, context, options.windows)
        for path, name in zip(options.texts, distinct_names(options.texts), strict=True)
    ]
    own = [text for text, _ in files]
    codes = list(dict.fromkeys(options.languages if own else (ENGLISH, *options.languages)))
    languages = [whole_language(code, tokenizer, context, options.windows) for code in codes]
    named = [text for text in languages if text.on.key in options.languages]

    others = {
        Subject(Kind.BUILT_IN, Path(file).stem, name): built_in.FOLDER / file for file, name in built_in.KINDS.items()
    }
    others |= {language(code): built_in.language_file(code) for code in LANGUAGES if code not in codes}
    starts = {subject: built_in.opening(tokenizer, path, context) for subject, path in others.items()}
    openings = [CheckText(subject, [window], is_partial=True) for subject, window in starts.items() if window]

    with_chats = [(text.on, chats) for text, chats in files if chats and tokenizer.can_chat]
    questions = users_questions([(on.name, chats) for on, chats in with_chats], tokenizer, context)
    conversations = digest(sorted(on.key for on, _ in with_chats)) if questions else None
    questions = questions or built_in_questions(tokenizer, context)
    return CheckTexts(own + languages, openings, own + named, questions, conversations)


def distinct_names(paths: Sequence[Path]) -> list[str]:
    """Each file's last name, with its place among the texts if another has that name too."""
    names = [last_name(path) for path in paths]
    return [name if names.count(name) == 1 else f"{name} (text {at})" for at, name in enumerate(names, 1)]


def users_text(
    path: Path, name: str, tokenizer: Tokenizer, context: int, limit: int | None
) -> tuple[CheckText, list[Chat]]:
    """The file's windows, and its first conversations. It is opened once, since it may be a pipe."""
    documents = read_documents(path)
    first = list(islice(documents, SEARCHED_DOCUMENTS))
    cut = first_windows(tokenizer, chain(first, documents), path, context, limit)
    key = digest(cut) if path.is_fifo() else file_digest(path).hex()
    text = CheckText(Subject(Kind.FILE, key, name), cut, is_partial=len(cut) == limit)
    return text, [document for document in first if isinstance(document, Chat)]


def whole_language(code: str, tokenizer: Tokenizer, context: int, limit: int | None) -> CheckText:
    path = built_in.language_file(code)
    if code != ENGLISH and not built_in.opening(tokenizer, path, context):
        raise Refusal(f"This model's tokenizer cannot write {LANGUAGES[code]}. Drop {code} from --languages.")
    cut = windows(tokenizer, path, context, limit)
    return CheckText(language(code), cut, is_partial=len(cut) == limit)
