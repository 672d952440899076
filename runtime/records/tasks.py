"""How a quantized model and its reference scored on the user's lm-eval tasks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    value: float
    reference: float
    stderr: float | None  # None where lm-eval gives none
    reference_stderr: float | None
    higher_is_better: bool

    @property
    def drop(self) -> float:
        """In its own units. One that should be low, such as perplexity, has no fixed scale: its rise is a share."""
        if self.higher_is_better:
            return self.reference - self.value
        return (self.value - self.reference) / (abs(self.reference) or 1)

    def is_past(self, limit: float) -> bool:
        """NaN is past any limit. A drop of just the limit is not, whatever the rounding of the two figures."""
        return not self.drop <= limit + 1e-9

    def change(self) -> str:
        return (
            f"{self.name} {'fell' if self.higher_is_better else 'rose'} from {self.reference:.4g} to {self.value:.4g}"
        )


@dataclass(frozen=True)
class TaskScore:
    name: str
    count: int  # of its documents
    metrics: tuple[Metric, ...]
    lost: int  # documents that the reference got right, and the quantized model wrong

    def past(self, limit: float) -> str | None:
        changes = [metric.change() for metric in self.metrics if metric.is_past(limit)]
        return f"On {self.name}, {' and '.join(changes)} over {self.count} cases" if changes else None


@dataclass(frozen=True)
class Case:
    """One of the lost documents. It holds the user's text, so no manifest or checkpoint stores it."""

    task: str
    document: int
    metric: str
    prompt: str
    expected: str
    reference_answer: str
    answer: str
