"""What a model knows of its own past: where it came from, how it was solved, and how it scored."""

from dataclasses import dataclass, field, replace
from typing import Any

from runtime.records.scores import Against, Check, Row


@dataclass(frozen=True)
class Origin:
    """The checkpoint that a model was made from. It is known by its weights, since paths change and are private."""

    name: str = "unknown"  # a hub id, or the last name of a path
    commit: str | None = None  # on the hub
    weights_digest: str | None = None  # None: unknown
    is_float: bool | None = None  # False if another tool had quantized it; None: unknown
    weight_count: int | None = None  # in its matrices, with a tied head counted once

    def __str__(self) -> str:
        return f"{self.name}@{self.commit[:12]}" if self.commit else self.name


@dataclass(frozen=True)
class CalibrationUse:
    source: str
    tokens: int
    documents_digest: str | None = None  # of the user's, if any were given


@dataclass(frozen=True)
class History:
    origin: Origin = Origin()
    scheme: str | None = None  # that which it is quantized for, such as 16a4w. None in a model that we did not make
    languages: tuple[str, ...] = ()  # those that its latest export was for
    checks: tuple[Check, ...] = ()
    failed_limit: float | None = None  # the --max-kl of its latest export, if a check was past that
    failed_tasks: dict[str, str] = field(default_factory=dict)  # how each was past --max-task-drop

    # How its weights were solved. These stay empty where another tool's codes were kept.
    mode: str | None = None  # the scheme and the solver, as -qmode gave them
    recipe: dict[str, Any] = field(default_factory=dict)  # the options that took effect
    transforms: tuple[str, ...] = ()
    skipped_transforms: tuple[str, ...] = ()
    calibration: CalibrationUse | None = None
    stages: dict[str, float] = field(default_factory=dict)  # the KL after each
    error_by_layer: tuple[float, ...] = ()
    grids: dict[str, int] = field(default_factory=dict)  # how many of the blocks' matrices are on each
    solved_again: str | None = None  # why weights that were already quantized could not be kept
    missed_target: str | None = None  # how --target-kl or --target-size was missed

    def with_check(self, check: Check, max_kl: float, max_task_drop: float | None = None) -> History:
        """A task that failed stays so, until it is within a limit against the float model."""
        failed_tasks = dict(self.failed_tasks)
        for task in check.task_scores:
            if max_task_drop is not None and (past := task.past(max_task_drop)):
                failed_tasks[task.name] = f"{past}, past --max-task-drop {max_task_drop}"
            elif max_task_drop is not None and check.against is Against.FLOAT:
                failed_tasks.pop(task.name, None)
        checks = (*(earlier for earlier in self.checks if not check.replaces(earlier)), check)
        history = replace(self, checks=checks, failed_tasks=failed_tasks)
        return replace(history, failed_limit=max_kl if history.failed_rows(max_kl) else None)

    def rows_past(self, limit: float) -> list[tuple[Check, Row]]:
        """Each row that is past the limit and that no later check has measured again, with its check."""
        return [
            (check, row)
            for index, check in enumerate(self.checks)
            for row in check.all_rows()
            if row.is_past(limit) and not any(later.repeats(row, check) for later in self.checks[index + 1 :])
        ]

    def failed_rows(self, limit: float) -> list[tuple[Check, Row]]:
        """Those of them that are gated."""
        return [(check, row) for check, row in self.rows_past(limit) if row.is_gated]
