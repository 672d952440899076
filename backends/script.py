"""Chooses the calls with which each kind of program is verified, and the text that they read.

Each method is called at the context's start, across each sliding window's edge, and at the context's end. The number
of calls does not depend on the context: the engine fills its cache between them.
"""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from eval.text import BUILT_IN
from runtime.engines.pte.text_runner import DRAFT, FORWARD, FORWARD_FROM
from runtime.model.decoder import Decoder
from runtime.system.files import read_text
from runtime.tokenizer.tokenizer import Tokenizer

CONCAT_STEPS = 6  # in each part; a step is slow on the emulator, and fewer make its mean noisy
INPLACE_STEPS = 12
CPU_SPAN = 64  # positions at each place, for XNNPACK
DRAFTS = (1, 1, 2, 4, 8, DRAFT)  # lengths of the calls that XNNPACK's attention takes token by token
LEAD = 64  # tokens of real text before each position that is compared


@dataclass(frozen=True)
class Call:
    part: str  # of the run; each has its own figure
    start: int
    end: int
    last_only: bool = False  # it gives one row of logits
    # If the model has a window, the call is repeated with some of the cache disturbed:
    tries_hidden: bool = False  # all that lies behind the window, which must change nothing
    tries_oldest: bool = False  # the oldest slot within it, which must change the logits

    @property
    def compared(self) -> range:
        return range(self.end - 1 if self.last_only else self.start, self.end)


def window_edges(decoder: Decoder) -> list[int]:
    """For each window that hides anything, the first position that cannot see position 0."""
    config = decoder.config
    return [config.window] if config.window and config.window < decoder.context and any(config.windowed) else []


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


def inplace_script(decoder: Decoder) -> list[Call]:
    """For QNN's one-token `forward`."""
    spans = places(decoder, INPLACE_STEPS)
    *calls, last = (call for name, span in spans.items() for call in steps(f"decoding {name}", span))
    return [*calls, trying_window(last)]


def forward_script(decoder: Decoder) -> list[Call]:
    """For XNNPACK's `forward`, which gives the last row of a call.

    Steps and prefills take turns, so each reads the other's entries and ends on a slot that nothing has written yet.
    The first prefill at each place is a whole prompt, from position 0.
    """
    calls = []
    for name, span in places(decoder, min(CPU_SPAN, decoder.context // 2)).items():
        prefill, decoding = f"{FORWARD}'s prefill {name}", f"{FORWARD}'s decoding {name}"
        calls.append(Call(prefill, 0, span.start + 1, last_only=True))
        for turn, position in enumerate(span[1:]):
            if turn % 2 == 0:
                calls.append(Call(decoding, position, position + 1, last_only=True))
            else:  # half of these are longer than a draft, and attend as a batch
                length = 2 + turn // 2 % (2 * DRAFT)
                calls.append(Call(prefill, max(position + 1 - length, 0), position + 1, last_only=True))
    end = decoder.context
    last_step = trying_window(Call(decoding, end - 1, end, last_only=True))
    return [*calls, last_step, Call(prefill, max(end - 2 * DRAFT, 0), end, last_only=True, tries_hidden=True)]


def forward_from_script(decoder: Decoder) -> list[Call]:
    """For the method that this machine calls: a prompt whose logits are skipped, a scored batch, then drafts."""
    calls = []
    for name, span in places(decoder, CPU_SPAN).items():
        batch, drafts = f"{FORWARD_FROM}'s batch {name}", f"{FORWARD_FROM}'s drafts {name}"
        middle = span.stop - min(sum(DRAFTS), len(span) // 2)
        if span.start:
            calls.append(Call(batch, max(span.start - 2 * DRAFT, 0), span.start, last_only=True))
        calls.append(trying_window(Call(batch, span.start, middle)))
        edges = sorted({min(edge, span.stop) for edge in accumulate(DRAFTS, initial=middle)})
        calls += [trying_window(Call(drafts, start, end)) for start, end in pairwise(edges)]
    return calls


def script_text(tokenizer: Tokenizer, context: int, calls: Iterable[Call]) -> list[int]:
    """Tokens for the whole context, and one more. No passage comes twice, since a model would only copy it.

    Where the built-in text is too short, it goes to the compared positions, and its words in random order to the rest.
    """
    text, rng, length = read_text(BUILT_IN), random.Random(0), context + 1
    supply, words = tokenizer.prefix + tokenizer.encode(text), text.split()
    if len(supply) >= length:
        return supply[:length]
    while len(supply) < length:
        supply += tokenizer.encode(" " + " ".join(rng.sample(words, len(words))))
    scored = {at for call in calls for at in range(call.compared.start - LEAD, call.end + 1)}
    order = sorted(range(length), key=lambda position: position not in scored)
    placed = dict(zip(order, supply, strict=False))
    return [placed[position] for position in range(length)]
