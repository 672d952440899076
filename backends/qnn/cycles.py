"""Reads the HTP compiler's estimate of a graph's cycles. This module runs inside a `QnnProcess`.

QNN reports it in the profile of `QnnGraph_finalize`. ExecuTorch's adaptor makes that call and drops the profile, so
the entry in QNN's table of functions is swapped for one that also reads it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_uint32, c_uint64, c_void_p

from runtime.qnn.sdk import HTP_LIBRARY

ESTIMATE = b"Simulated (Accelerator exec cycles)"


class CEvent(Structure):
    _fields_ = (("kind", c_uint32), ("unit", c_uint32), ("value", c_uint64), ("name", c_char_p))


Finalize = CFUNCTYPE(c_uint64, c_void_p, c_void_p, c_void_p)
ListEvents = CFUNCTYPE(c_uint64, c_uint64, POINTER(POINTER(c_uint64)), POINTER(c_uint32))


class CInterface(Structure):
    """`QnnInterface_t`, up to the last function that is called."""

    _fields_ = (
        ("backend", c_uint32),
        ("provider", c_char_p),
        ("api_versions", c_uint32 * 6),
        ("before_finalize", c_void_p * 19),
        ("finalize_graph", c_void_p),
        ("before_events", c_void_p * 10),
        ("list_events", ListEvents),
        ("list_sub_events", ListEvents),
        ("read_event", CFUNCTYPE(c_uint64, c_uint64, POINTER(CEvent))),
    )


def estimate_in(interface: CInterface, owner: int, is_event: bool = False) -> int | None:
    """Searches a profile's tree of events."""
    events, count = POINTER(c_uint64)(), c_uint32()
    (interface.list_sub_events if is_event else interface.list_events)(owner, byref(events), byref(count))
    for index in range(count.value):
        event = CEvent()
        interface.read_event(events[index], byref(event))
        if found := event.value if event.name == ESTIMATE else estimate_in(interface, events[index], is_event=True):
            return found
    return None


@contextmanager
def reading_estimates() -> Iterator[list[int | None]]:
    """A list that gains an entry for each graph that is compiled inside, with profiling on."""
    providers = POINTER(POINTER(CInterface))()
    ctypes.CDLL(HTP_LIBRARY).QnnInterface_getProviders(byref(providers), byref(c_uint32()))
    interface, estimates = providers[0].contents, list[int | None]()
    original = interface.finalize_graph

    def finalize(graph: int, profile: int | None, signal: int | None) -> int:
        status = Finalize(original)(graph, profile, signal)
        estimates.append(estimate_in(interface, profile) if profile else None)
        return status

    callback = Finalize(finalize)
    interface.finalize_graph = ctypes.cast(callback, c_void_p)
    try:
        yield estimates
    finally:
        interface.finalize_graph = original
