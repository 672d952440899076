"""Scores several models on the same texts and tasks, and lays the figures side by side."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from eval import task_results
from eval.metrics import score_all
from eval.task_results import Results, error_name, metrics
from eval.tasks import TaskRun
from eval.text import windows
from runtime.cli.tables import with_error
from runtime.engines.execution import EXACT, Execution
from runtime.engines.runnable import Runnable
from runtime.records.scores import Score
from runtime.source import Source, public_name
from runtime.system.errors import Refusal
from runtime.system.marks import collective
from runtime.system.progress import stage
from runtime.tokenizer.tokenizer import Tokenizer

BUILT_IN = "the built-in text"


@dataclass
class Column:
    """One model's figures."""

    name: str
    bytes: int  # of a bundle's program, or of a checkpoint's weights
    is_reference: bool
    texts: dict[str, Score] = field(default_factory=dict)
    tasks: Results | None = None

    def only_figures(self) -> dict[str, Any]:
        """For a run with only tasks, or only one text."""
        return metrics(self.tasks) if self.tasks else known_figures(*self.texts.values())

    def only_table(self) -> str:
        if self.tasks:
            from lm_eval.utils import make_table

            return make_table(self.tasks)
        figures = self.only_figures().items()
        return "\n".join(f"{name:<22}{round(value, 4)}" for name, value in figures if name != "kl_by_position")


def check_comparable(tokenizer: Tokenizer, other: Tokenizer) -> None:
    if not tokenizer.has_vocabulary_of(other):
        raise Refusal("The model and its reference have different vocabularies, so KL between them has no meaning.")


def known_figures(score: Score) -> dict[str, Any]:
    return {name: value for name, value in asdict(score).items() if value is not None}


def open_alike(sources: Sequence[Source], context: int | None, execution: Execution) -> list[Runnable]:
    """Without a `context`, at the longest that all have."""
    models = [Runnable(source, context, execution) for source in sources]
    shortest = min(model.context for model in models)
    pairs = zip(sources, models, strict=True)
    return [model if model.context == shortest else Runnable(source, shortest, execution) for source, model in pairs]


@collective
def compare(
    sources: Sequence[Source],
    reference: Source | None,
    texts: Sequence[Path],
    tasks: TaskRun,
    context: int | None = None,
    limit: int | None = None,
    execution: Execution = EXACT,
) -> list[Column]:
    """The reference comes last. It runs once, and in float32, so that KL includes what a model's kernels add."""
    if tasks.names:
        tasks.load()  # so that a task which cannot load is refused before a model is read
    models = open_alike(sources, context, execution)
    first = models[0]
    if reference:
        models.append(Runnable(reference, first.context, replace(EXACT, device=execution.device)))
    wanted: Sequence[Path | None] = texts or ([] if tasks.names else [None])
    for model in models[1:] if wanted else ():
        check_comparable(first.tokenizer, model.tokenizer)
    cuts = {str(text or BUILT_IN): windows(first.tokenizer, text, first.context, limit) for text in wanted}
    if tasks.names:
        from eval.harness import rehearse_tasks, run_tasks  # slow to import

        for model in models:
            rehearse_tasks(model.tokenizer, model.context, tasks)

    with ExitStack() as stack:
        engines = [stack.enter_context(model.start()) for model in models]
        names = [
            source if isinstance(source, str) else public_name(source) for source in (*sources, reference) if source
        ]
        columns = [
            Column(name, model.size(), at == len(sources))
            for at, (name, model) in enumerate(zip(names, models, strict=True))
        ]
        for name, cut in cuts.items():
            with stage("Scoring"):
                scores = score_all(
                    engines[: len(sources)], cut, engines[-1] if reference else None, len(first.tokenizer)
                )
            if (own := scores[0].reference_perplexity) is not None:
                scores.append(Score(scores[0].tokens, own))
            for column, score in zip(columns, scores, strict=True):
                column.texts[name] = score
        for column, model, engine in zip(columns, models, engines, strict=True) if tasks.names else ():
            with stage("Tasks"):
                column.tasks = run_tasks(engine, model.tokenizer, model.context, tasks)
    return columns


def as_json(columns: Sequence[Column]) -> dict[str, Any]:
    def describe(column: Column) -> dict[str, Any]:
        texts = {name: known_figures(score) for name, score in column.texts.items()}
        return {
            "source": column.name,
            "bytes": column.bytes,
            "texts": texts,
            "tasks": metrics(column.tasks) if column.tasks else {},
        }

    reference = next((describe(column) for column in columns if column.is_reference), None)
    return {"sources": [describe(column) for column in columns if not column.is_reference], "reference": reference}


def rows(columns: Sequence[Column]) -> Iterator[list[str]]:
    yield ["", *(column.name + (" (reference)" if column.is_reference else "") for column in columns)]
    yield ["Size, MB", *(f"{column.bytes / 1e6:.1f}" for column in columns)]
    for text, first in columns[0].texts.items():
        scores = [column.texts[text] for column in columns]
        yield [f"{text}, {first.tokens} tokens"]
        if first.kl is not None:
            yield ["  KL", *("" if each.kl is None else with_error(each.kl, each.kl_stderr) for each in scores)]
            yield ["  same top token", *("" if each.top1 is None else f"{each.top1:.1%}" for each in scores)]
        yield ["  perplexity", *(f"{each.perplexity:#.4g}" for each in scores)]
    results = [column.tasks for column in columns if column.tasks]
    for task, names in metrics(results[0]).items() if results else ():
        figures = [metrics(each)[task] for each in results]
        yield [f"{task}, {task_results.count_of(results[0], task)} cases"]
        for name in (name for name in names if "_stderr" not in name):
            yield [f"  {name}", *(with_error(each[name], each.get(error_name(name))) for each in figures)]


def write_samples(columns: Sequence[Column], folder: Path) -> None:
    """Each file's name starts with its model's place in the command."""
    for place, column in enumerate(columns, 1):
        if column.tasks:
            task_results.write_samples(column.tasks, folder, "reference" if column.is_reference else str(place))
