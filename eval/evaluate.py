"""Opens models by name and scores them."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from eval.metrics import score
from eval.tasks import TaskRun
from eval.text import windows
from runtime.engines.execution import EXACT, Execution
from runtime.engines.runnable import Runnable
from runtime.records.scores import Score
from runtime.source import Source
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.system.progress import stage
from runtime.tokenizer.tokenizer import Tokenizer


def check_comparable(tokenizer: Tokenizer, other: Tokenizer) -> None:
    if not tokenizer.has_vocabulary_of(other):
        raise Refusal("The model and its reference have different vocabularies, so KL between them has no meaning.")


@collective
def evaluate(
    source: Source,
    text: Path | None = None,
    max_seq_len: int | None = None,
    limit: int | None = None,
    reference: Source | None = None,
    execution: Execution = EXACT,
) -> Score:
    """The reference always runs in float32, so that KL includes what the model's kernels add."""
    model = Runnable(source, max_seq_len, execution)
    other = Runnable(reference, model.context, replace(EXACT, device=execution.device)) if reference else None
    if other:
        check_comparable(model.tokenizer, other.tokenizer)
    cut = windows(model.tokenizer, text, model.context, limit)
    with model.start() as engine, other.start() if other else nullcontext() as expected, stage("Scoring"):
        return score(engine, cut, expected, len(model.tokenizer))


def evaluate_tasks(
    source: Source, tasks: TaskRun, max_seq_len: int | None = None, execution: Execution = EXACT
) -> dict[str, Any]:
    """lm-eval's own results."""
    from eval.harness import rehearse_tasks, run_tasks

    model = Runnable(source, max_seq_len, execution)
    rehearse_tasks(model.tokenizer, model.context, tasks)
    with model.start() as engine, stage("Tasks"):
        return run_tasks(engine, model.tokenizer, model.context, tasks)
