"""Stages of work: each is timed, and drawn as one bar on stderr while a command runs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from runtime.system.privacy import printable


@dataclass
class Journal:
    console: Console | None = None  # None: time the stages in silence
    seconds: dict[str, float] = field(default_factory=dict)


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)
_bar: ContextVar[Progress | None] = ContextVar("bar", default=None)


@contextmanager
def journal(console: Console | None = None) -> Iterator[Journal]:
    """Collect the times of the stages inside. They are drawn where an enclosing journal draws."""
    outer = _journal.get()
    current = Journal(console or (outer.console if outer else None))
    token = _journal.set(current)
    try:
        yield current
    finally:
        _journal.reset(token)


@contextmanager
def stage(name: str) -> Iterator[None]:
    current = _journal.get()
    if current is None or _bar.get() is not None:  # a stage within a stage is part of it
        yield
        return
    console = current.console or Console(quiet=True)
    columns = TextColumn("{task.description:<28}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(
        *columns,
        TimeRemainingColumn(compact=True),
        console=console,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    bar.add_task(name, total=None)
    token, began = _bar.set(bar), time.perf_counter()
    try:
        with bar if console.is_terminal else nullcontext():  # a log file gets only the closing line
            yield
    finally:
        _bar.reset(token)
    seconds = time.perf_counter() - began
    current.seconds[name] = current.seconds.get(name, 0.0) + seconds
    console.print(f"{name:<28} {seconds:6.1f} s", markup=False, highlight=False)


def note(text: str) -> None:
    """Tell the user now, between stages."""
    if (current := _journal.get()) and current.console:
        current.console.print(printable(text), markup=False, highlight=False, soft_wrap=True)


def track[T](items: Iterable[T]) -> Iterator[T]:
    """Move the current stage's bar as the items are used."""
    bar, listed = _bar.get(), list(items)
    for done, item in enumerate(listed):
        if bar is not None:
            bar.update(bar.task_ids[0], total=len(listed), completed=done)
        yield item
