"""The figures of the eager check, as a checkpoint and a manifest store them."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from runtime.records.tasks import TaskScore

LATER_KEYS = ("rows", "task_scores", "tasks_digest", "kl_stderr")


@dataclass(frozen=True)
class Score:
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # from the reference to the model, in nats per token
    top1: float | None = None
    kl_by_position: list[float] | None = None  # the mean over each stretch of `eval.metrics.ROWS` positions
    kl_stderr: float | None = None  # None for a text of only one such stretch


@dataclass(frozen=True)
class Answer:
    question: str  # in the user's conversations, only where it stands
    text: str  # empty for those, since it may repeat their words
    loops: bool
    reference: str | None = None  # the reference model's own answer


@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    score: Score
    conversations: str | None = None  # a digest of the user's files that were answered; None for the built-in questions


class Against(StrEnum):
    """What a quantized model was compared with. Only the float model shows all that quantizing lost."""

    FLOAT = "float"
    IMPORTED = "imported"  # the weights as another tool had quantized them
    UNROUNDED = "unrounded"  # its own weights, with float activations
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Text:
    name: str | None = None  # of the user's file; None for the built-in text
    digest: str | None = None

    def __str__(self) -> str:
        return self.name or "the check text"


class Kind(StrEnum):
    FILE = "file"  # a text of the user's
    LANGUAGE = "language"  # the built-in text in one
    BUILT_IN = "built-in"  # a built-in kind of text, such as code
    ANSWERS = "answers"  # the model's own


@dataclass(frozen=True)
class Subject:
    """What a row was measured on. Two are equal whatever they are called."""

    kind: Kind
    key: str  # a file's digest, a language's code, a kind's short name, or the digest of the conversations answered
    name: str = field(compare=False)  # for people


@dataclass(frozen=True)
class Row:
    on: Subject
    score: Score
    is_gated: bool  # past the limit, it fails the export. Otherwise the verdict only names it
    is_partial: bool  # some of the text may have been left out

    def is_past(self, limit: float) -> bool:
        """NaN is past any limit."""
        return self.score.kl is not None and not self.score.kl <= limit

    def covers(self, tokens: int) -> bool:
        """Whether it read that many tokens of its text, or all that there are."""
        return not self.is_partial or self.score.tokens >= tokens


@dataclass(frozen=True)
class Check:
    """One comparison of a quantized model with a reference."""

    reference: str  # its name
    text: Score  # on the first text
    chat: Answers | None = None
    tasks: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by model, task and metric
    against: Against = Against.UNKNOWN
    on: Text = Text()
    model_digest: str | None = None  # of the quantized model, with its activation ranges
    context: int | None = None
    is_partial: bool = False  # --limit may have left out some of the first text
    rows: tuple[Row, ...] = ()  # every other text, language and kind of text
    task_scores: tuple[TaskScore, ...] = ()
    tasks_digest: str | None = None  # of their settings and data

    def all_rows(self) -> list[Row]:
        """With the first text and the answers, which have fields of their own."""
        kind, key = (Kind.FILE, self.on.digest) if self.on.digest else (Kind.LANGUAGE, "en")
        rows = [Row(Subject(kind, key, str(self.on)), self.text, is_gated=True, is_partial=self.is_partial)]
        if self.chat:
            name = "its own answers" + (" to your conversations" if self.chat.conversations else "")
            answers = Subject(Kind.ANSWERS, self.chat.conversations or "", name)
            rows.append(Row(answers, self.chat.score, is_gated=True, is_partial=False))
        return [*rows, *self.rows]

    def gates(self, subject: Subject, tokens: int) -> bool:
        """Whether it holds that text to the limit, on that many tokens or on all that there are."""
        return any(row.on == subject and row.is_gated and row.covers(tokens) for row in self.all_rows())

    def repeats(self, row: Row, earlier: Check) -> bool:
        """Whether this measures a row of `earlier` again. For a gated row, less text or fewer answers do not count."""
        if earlier.against is Against.FLOAT and self.against is not Against.FLOAT:
            return False
        if not row.is_gated:
            return any(own.on == row.on for own in self.all_rows())
        answers, earlier_answers = (len(check.chat.answers) if check.chat else 0 for check in (self, earlier))
        if row.on.kind is Kind.ANSWERS and answers < earlier_answers:
            return False
        return self.gates(row.on, row.score.tokens)

    def replaces(self, earlier: Check) -> bool:
        """Whether this measures again all that `earlier` gated."""
        return all(self.repeats(row, earlier) for row in earlier.all_rows() if row.is_gated)


def without_empty_later_keys(value: Any) -> Any:
    """For JSON that holds checks, so that one which an earlier release stored is given as it was stored."""
    if isinstance(value, list):
        return list(map(without_empty_later_keys, value))
    if not isinstance(value, dict):
        return value
    kept = {key: item for key, item in value.items() if key not in LATER_KEYS or item not in (None, [])}
    return {key: without_empty_later_keys(item) for key, item in kept.items()}
