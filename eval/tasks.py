"""Finds lm-eval tasks by name."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.defaults import TASK_BATCH
from runtime.system.errors import Refusal

TASK_HELP = {
    "apply_chat_template": "put each task's question in the model's chat template",
    "system_instruction": "a system message for the tasks",
}


@dataclass(frozen=True)
class TaskRun:
    tasks: Sequence[str]  # each may be a list with commas
    include_path: Path | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    batch_size: int = TASK_BATCH
    apply_chat_template: bool = False
    system_instruction: str | None = None

    def __post_init__(self) -> None:
        if self.num_fewshot is not None and self.num_fewshot < 0:
            raise Refusal("--num_fewshot must be at least 0.")

    @property
    def names(self) -> list[str]:
        return [name for item in self.tasks for name in item.split(",") if name]

    @cached_property
    def manager(self) -> Any:
        """lm-eval's index of tasks. Its own thousands are slow to index, so they are read only when needed."""
        from lm_eval.tasks import TaskManager

        if self.include_path and not self.include_path.is_dir():
            raise Refusal(f"--include_path {self.include_path} is not a folder.")
        folder = str(self.include_path) if self.include_path else None
        manager = TaskManager(include_path=folder, include_defaults=False)
        if not set(self.names) <= set(manager.all_tasks):
            manager = TaskManager(include_path=folder)
        if unknown := [name for name in self.names if name not in manager.all_tasks]:
            raise Refusal(f"lm-eval has no task {unknown[0]!r}. For a task file of your own, give --include_path.")
        return manager

    @cached_property
    def loaded(self) -> dict[str, Any]:
        """lm-eval's tasks and groups, with their data. Every model is run on these."""
        manager = self.manager
        try:
            return manager.load(self.names)
        except Exception as error:  # the datasets library and the hub client raise many types
            cause = (str(error).strip() or repr(error)).splitlines()[0]
            raise Refusal(f"Cannot load the data of {', '.join(self.names)}: {cause}") from error

    def load(self) -> dict[str, Any]:
        """Each task by name. Groups are expanded."""
        return self.loaded["tasks"]

    @cached_property
    def digest(self) -> str | None:
        """Of the settings and the data, on which a score depends."""
        from runtime.checkpoint.digests import digest

        if not self.names:
            return None
        options = self.limit, self.num_fewshot, self.apply_chat_template, self.system_instruction
        tasks = self.load().values()
        data = (list(task.eval_docs) for task in tasks)
        return digest(options, [task.dump_config() for task in tasks], *data)
