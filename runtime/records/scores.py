"""The figures of the eager check, as a checkpoint and a manifest store them."""

from dataclasses import dataclass, field
from enum import StrEnum


@dataclass(frozen=True)
class Score:
    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None  # from the reference to the model, in nats per token
    top1: float | None = None
    kl_by_position: list[float] | None = None  # the mean over each stretch of `eval.metrics.ROWS` positions


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    loops: bool
    reference: str | None = None  # the reference model's own answer


@dataclass(frozen=True)
class Answers:
    answers: list[Answer]
    score: Score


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


@dataclass(frozen=True)
class Check:
    """One comparison of a quantized model with a reference."""

    reference: str  # its name
    text: Score
    chat: Answers | None = None
    tasks: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by model, task and metric
    against: Against = Against.UNKNOWN
    on: Text = Text()
    model_digest: str | None = None  # of the quantized model, with its activation ranges
    context: int | None = None
    is_partial: bool = False  # --limit may have left out some of the text

    def past(self, limit: float) -> dict[str, float]:
        """Each KL that is past the limit, by what it was measured on. NaN is past any limit."""
        scores = {str(self.on): self.text} | ({"its own answers": self.chat.score} if self.chat else {})
        return {where: score.kl for where, score in scores.items() if score.kl is not None and not score.kl <= limit}

    def replaces(self, earlier: "Check") -> bool:
        """Whether this measures again what `earlier` did. A look at less of the text, or at fewer answers, does not."""
        if self.on.digest != earlier.on.digest:
            return False
        if earlier.against is Against.FLOAT and self.against is not Against.FLOAT:
            return False
        answers, earlier_answers = (len(check.chat.answers) if check.chat else 0 for check in (self, earlier))
        return self.covers(earlier.text.tokens) and answers >= earlier_answers

    def covers(self, tokens: int) -> bool:
        """Whether it read that many tokens of its text, or all that there are."""
        return not self.is_partial or self.text.tokens >= tokens
