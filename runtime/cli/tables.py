"""Prints tables."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from runtime.system.privacy import printable


def with_error(value: float, stderr: float | None) -> str:
    return f"{value:.4f}" if stderr is None else f"{value:.4f} ± {stderr:.4f}"


def print_rows(rows: Iterable[Sequence[str]]) -> None:
    """Each row is a label, and then its values."""
    table, rows = Table(show_header=False, box=None, pad_edge=False), list(rows)
    table.add_column(style="bold", no_wrap=True)
    for _ in range(1, max(map(len, rows), default=0)):
        table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    with console.capture() as captured:
        console.print(table)
    print(*(line.rstrip() for line in captured.get().splitlines()), sep="\n")
