"""Runs the user's tasks on the quantized model and on its reference, and keeps the cases in which it fell behind."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from eval import task_results
from eval.tasks import TaskRun
from export.workspace.steps import Work, input_digest
from runtime import bundle
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.model import Model
from runtime.records.scores import Check
from runtime.records.serialization import from_json, to_json
from runtime.records.tasks import TaskScore
from runtime.system.files import write_json
from runtime.system.progress import stage


def check_tasks(
    checked: Check, model: Model, reference: Model, tasks: TaskRun, log_samples: bool, folder: Path, work: Work
) -> Check:
    """The check, with the tasks' scores. What holds the user's text goes to files in `folder`."""
    if not tasks.names or (checked.tasks_digest == tasks.digest and not log_samples):
        return checked
    from eval.harness import run_tasks  # slow to import

    def run(scratch: Path) -> dict[str, Any]:
        models = {"quantized": model, "reference": replace(reference, tokenizer=model.tokenizer)}
        results = {
            name: run_tasks(EagerEngine(each.decoder), each.tokenizer, model.decoder.context, tasks)
            for name, each in models.items()
        }
        scores, cases = task_results.compare(results["quantized"], results["reference"])
        if cases:
            write_json(scratch / bundle.TASK_CASES, {"cases": [to_json(case) for case in cases]})
        for name in results if log_samples else ():
            task_results.write_samples(results[name], scratch, f"samples-{name}")
        figures = {name: task_results.metrics(each) for name, each in results.items()}
        return {"figures": figures, "scores": [to_json(score) for score in scores]}

    with stage("Tasks"):
        steps = work.part(
            "tasks", input_digest(model), input_digest(reference), tasks.digest, log_samples, shared=False
        )
        found = steps.keep_files("scored", run, folder)
    scores = tuple(from_json(TaskScore, score) for score in found["scores"])
    return replace(checked, tasks=found["figures"], task_scores=scores, tasks_digest=tasks.digest)
