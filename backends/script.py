"""The parts from which each backend writes its script: the calls with which its program is verified.

Each method is called at the context's start, across each sliding window's edge, and at the context's end. The number
of calls does not depend on the context: the engine fills its cache between them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from runtime.engines.engine import Engine
from runtime.model.decoder import Decoder


@dataclass(frozen=True)
class Call:
    part: str  # of the run; each has its own figure
    start: int
    end: int
    last_only: bool = False  # it gives one row of logits
    # If the model has a window, the call is repeated with some of the cache disturbed:
    tries_hidden: bool = False  # all that lies behind the window, which must change nothing
    tries_oldest: bool = False  # the oldest slot within it, which must change the logits
    method: str | None = None  # the one that must answer, where the engine would not choose it

    @property
    def compared(self) -> range:
        return range(self.end - 1 if self.last_only else self.start, self.end)


@dataclass(frozen=True)
class Run:
    """Calls of a program, in order, on one cache."""

    engine: Callable[[], Engine]  # called when the run starts, so that only one cache is held at a time
    calls: Sequence[Call]


def window_edges(decoder: Decoder) -> list[int]:
    """For each window that hides anything, the first position that cannot see position 0."""
    config = decoder.config
    return [config.window] if config.window and config.window < decoder.context else []


def places(decoder: Decoder, length: int) -> dict[str, range]:
    """`length` positions at the start, around each window's edge, and at the end."""
    context, length = decoder.context, min(length, decoder.context)
    starts = {"at the context's start": 0}
    for edge in window_edges(decoder):
        starts[f"across the window's edge at {edge}"] = min(max(edge - length // 4, 0), context - length)
    starts["at the context's end"] = context - length
    return {name: range(start, start + length) for name, start in starts.items()}


def steps(part: str, positions: Iterable[int]) -> list[Call]:
    return [Call(part, position, position + 1) for position in positions]


def trying_window(call: Call) -> Call:
    return replace(call, tries_hidden=True, tries_oldest=True)
