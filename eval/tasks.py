"""Finds lm-eval tasks by name."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runtime.errors import Refusal


def task_names(given: Sequence[str]) -> list[str]:
    return [name for item in given for name in item.split(",") if name]


def task_manager(names: Sequence[str], include_path: Path | None) -> Any:
    """lm-eval's index of tasks. Its own thousands are slow to index, so they are read only when needed."""
    from lm_eval.tasks import TaskManager

    if include_path and not include_path.is_dir():
        raise Refusal(f"--include_path {include_path} is not a folder.")
    folder = str(include_path) if include_path else None
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        raise Refusal(f"lm-eval has no task {unknown[0]!r}. For a task file of your own, give --include_path.")
    return manager


def load_tasks(given: Sequence[str], include_path: Path | None) -> dict[str, Any]:
    """Each task by name, with its data. Groups are expanded."""
    names = task_names(given)
    manager = task_manager(names, include_path)
    try:
        return manager.load(names)["tasks"]
    except Exception as error:  # the datasets library and the hub client raise many types
        raise Refusal(f"Cannot load the data of {', '.join(names)}: {str(error).strip().splitlines()[0]}") from error
