"""Reads lm-eval's results: a task's figures beside a reference's, and the cases that only the reference got right."""

import json
import re
from collections.abc import Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from runtime.records.tasks import Case, Metric, TaskScore

Results = dict[str, Any]  # as lm-eval's `simple_evaluate` returns them
Sample = dict[str, Any]


def metrics(results: Results) -> dict[str, dict[str, float]]:
    """For each task, its figures under lm-eval's names."""
    return {
        task: {
            name.removesuffix(",none"): float(value)
            for name, value in row.items()
            if "," in name and isinstance(value, int | float)
        }
        for task, row in results["results"].items()
    }


def count_of(results: Results, task: str) -> int:
    """Of its documents. A group has those of its tasks."""
    if task in results["n-samples"]:
        return results["n-samples"][task]["effective"]
    return sum(count_of(results, part) for part in results["group_subtasks"].get(task, ()))


def error_name(name: str) -> str:
    """lm-eval's name for the standard error of a figure, whose own name may end in a comma and a filter's."""
    metric, comma, chosen_filter = name.partition(",")
    return f"{metric}_stderr{comma}{chosen_filter}"


def answer_of(sample: Sample, output_type: str) -> str:
    """What the model wrote, or the choice that it found likeliest."""
    answers = sample["filtered_resps"]
    if output_type == "generate_until":
        return str(answers[0])
    if output_type != "multiple_choice":
        return "the expected text" if answers[0][1] else "another text"
    choices = [continuation.strip() for _, continuation in sample["arguments"]]
    return choices[max(range(len(answers)), key=lambda index: answers[index][0])]


def expected_of(sample: Sample, output_type: str) -> str:
    target = sample["target"]
    if output_type == "multiple_choice" and type(target) is int:
        return sample["arguments"][target][1].strip()
    return str(target)


def lost_cases(ours: Results, reference: Results, task: str) -> Iterator[Case]:
    """Those with a metric of 1 for the reference and of 0 for our model, once each."""
    is_better, seen = ours["higher_is_better"].get(task, {}), set()
    for sample, other in zip(ours["samples"].get(task, ()), reference["samples"].get(task, ()), strict=True):
        scored = [name for name in sample["metrics"] if is_better.get(name) and isinstance(sample[name], Real)]
        lost = [name for name in scored if other[name] == 1 and sample[name] == 0]
        if lost and sample["doc_id"] not in seen:
            seen.add(sample["doc_id"])
            kind = ours["configs"][task]["output_type"]
            answers = expected_of(sample, kind), answer_of(other, kind), answer_of(sample, kind)
            yield Case(task, sample["doc_id"], lost[0], sample["arguments"][0][0], *answers)


def compare(ours: Results, reference: Results) -> tuple[list[TaskScore], list[Case]]:
    scores, cases, expected = [], [], metrics(reference)
    for task, figures in metrics(ours).items():
        is_better, theirs = ours["higher_is_better"].get(task, {}), expected[task]
        found = tuple(
            Metric(
                name,
                value,
                theirs[name],
                figures.get(error_name(name)),
                theirs.get(error_name(name)),
                is_better.get(name.partition(",")[0]) is not False,
            )
            for name, value in figures.items()
            if "_stderr" not in name
        )
        lost = list(lost_cases(ours, reference, task))
        scores.append(TaskScore(task, count_of(ours, task), found, len(lost)))
        cases += lost
    return scores, cases


def write_samples(results: Results, folder: Path, model: str) -> None:
    """A file for each task, with a line of JSON for each document, as lm-eval's --log_samples gives."""
    from lm_eval.utils import handle_non_serializable

    folder.mkdir(parents=True, exist_ok=True)
    for task, samples in results["samples"].items():
        lines = (json.dumps(sample, default=handle_non_serializable) + "\n" for sample in samples)
        name = re.sub(r"[^\w.-]", "_", f"{model}-{task}")
        (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")
