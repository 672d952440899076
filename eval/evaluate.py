"""Opens models by name and scores them."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

from eval.metrics import Score, score
from eval.tasks import TaskRun
from eval.text import windows
from runtime.errors import Refusal
from runtime.progress import stage
from runtime.session import Runnable
from runtime.source import Source


def evaluate(
    source: Source,
    text: Path | None = None,
    max_seq_len: int | None = None,
    limit: int | None = None,
    reference: Source | None = None,
) -> Score:
    model = Runnable(source, max_seq_len)
    other = Runnable(reference, model.context) if reference else None
    if other and other.tokenizer.backend.get_vocab() != model.tokenizer.backend.get_vocab():
        raise Refusal(f"{source} and {reference} have different vocabularies, so KL between them has no meaning.")
    cut = windows(model.tokenizer, text, model.context, limit)
    with model.start() as engine, other.start() if other else nullcontext() as expected, stage("Scoring"):
        return score(engine, cut, expected, len(model.tokenizer))


def evaluate_tasks(source: Source, tasks: TaskRun, max_seq_len: int | None = None) -> dict[str, Any]:
    """lm-eval's own results."""
    from eval.harness import run_tasks

    model = Runnable(source, max_seq_len)
    with model.start() as engine, stage("Tasks"):
        return run_tasks(engine, model.tokenizer, model.context, tasks)
