"""The calls with which a QNN program is verified."""

from backends.qnn.contract import TREE_WIDTH, Shape
from backends.qnn.host.engine import QnnEngine
from backends.script import Call, Run, places, steps, trying_window
from runtime.model.decoder import Decoder

CONCAT_STEPS = 6  # in each part; a step is slow on the emulator, and fewer make its mean noisy
INPLACE_STEPS = 12
DECOYS = 4  # nodes of a tree that are off the text's path, and that it must not see


def concat_script(decoder: Decoder, chunk: int) -> list[Call]:
    """For Qualcomm's runner. Each method reads entries that the other wrote.

    A chunk is slow. Its masks are inputs, so the last chunk alone shows whether it obeys the window's.
    """
    context, last_chunk, count = decoder.context, decoder.context - chunk, CONCAT_STEPS // 2
    calls = [
        Call("the first prefill chunk", 0, chunk),
        Call("the last prefill chunk", last_chunk, context, tries_hidden=True),
    ]
    between = {*range(chunk, chunk + count), *range(last_chunk - count, last_chunk)}
    calls += steps("decoding between the chunks", (at for at in between if 0 <= at < context))
    _, *later = places(decoder, CONCAT_STEPS).items()
    for name, span in later:
        calls += steps(f"decoding {name}", span)
    *calls, last = sorted(calls, key=lambda call: call.start)
    return [*calls, trying_window(last)]


def further_script(shape: Shape) -> list[Call]:
    """Up to the end of the method's own context. A tree's tokens leave room for decoys, and its second call reads the
    entries that were kept of the first."""
    part = f"{shape.method} at its context's end"
    if shape.width > TREE_WIDTH:
        return [Call(part, shape.past, shape.context, tries_hidden=True, method=shape.method)]
    count = TREE_WIDTH - DECOYS
    first = Call(part, shape.past - count, shape.past, method=shape.method)
    return [first, Call(part, shape.past, shape.past + count, tries_hidden=True, method=shape.method)]


def inplace_script(decoder: Decoder) -> list[Call]:
    """For QNN's one-token `forward`."""
    spans = places(decoder, INPLACE_STEPS)
    *calls, last = (call for name, span in spans.items() for call in steps(f"decoding {name}", span))
    return [*calls, trying_window(last)]


def emulator_runs(decoder: Decoder, emulator: QnnEngine) -> list[Run]:
    calls = inplace_script(decoder) if emulator.chunk == 1 else concat_script(decoder, emulator.chunk)
    calls += [call for shape in emulator.further.values() for call in further_script(shape)]
    return [Run(lambda: emulator, calls)]
