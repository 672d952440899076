"""Copies an in-place `.pte`, so that its cache can be written from outside. This module runs inside a `QnnProcess`.

ExecuTorch's delegate keeps to itself each port that has "mutbuf_" in its name. The copy has the same compiled graphs
with those ports renamed, and its method takes them as further inputs. As in the delegate, one buffer is both a
cache's input and its output.
"""

import re
from pathlib import Path

from backends.qnn.host.system import Port, open_context
from runtime.engines.pte.contents import read_contents

HIDDEN, EXPOSED = "mutbuf_", "buffer_"  # of one length, so that nothing else in the context moves
DTYPES = {0x408: "uint8", 0x416: "uint16"}  # QNN's unsigned fixed-point types


def cache_number(port: Port) -> int | None:
    """It pairs a cache's input with its output."""
    match = re.search(rf"{HIDDEN}(\d+)", port.name)
    return int(match[1]) if match else None


def expose_caches(source: Path, copy: Path) -> list[Port]:
    """Returns the further inputs: each layer's keys, then its values."""
    contents, caches, contexts = read_contents(source), [], {}
    (plan,) = (plan for plan in contents.program.execution_plan if plan.delegates)
    for instruction in plan.chains[0].instructions:
        call = instruction.instr_args
        segment = plan.delegates[call.delegate_index].processed.index
        context = contents.segment(segment)
        contexts[segment] = context.replace(HIDDEN.encode(), EXPOSED.encode())
        graph = open_context(context).graphs[plan.name]
        inputs = sorted(graph.inputs, key=lambda port: int(port.name.split("_")[1]))  # as the delegate takes them
        values = {}
        for port in inputs:
            if (number := cache_number(port)) is not None:
                values[number] = contents.add_input(plan, DTYPES[port.data_type], port.shape)
                caches.append(port)
        given, numbers = iter(call.args), map(cache_number, inputs + graph.outputs)
        call.args = [next(given) if number is None else values[number] for number in numbers]
    contents.write(copy, contexts)
    return caches
