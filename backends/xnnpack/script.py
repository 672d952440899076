"""The calls with which an XNNPACK program is verified."""

from itertools import accumulate, pairwise

from backends.script import Call, places, trying_window
from runtime.engines.pte.text_runner import DRAFT, FORWARD, FORWARD_FROM
from runtime.model.decoder import Decoder
from runtime.model.delta_net import DeltaRule

CPU_SPAN = 64  # positions at each place, for XNNPACK
ONWARD = (1, 2, 1, 3)  # lengths of the calls, in turn, where none may overlap another
DRAFTS = (1, 1, 2, 4, 8, DRAFT)  # lengths of the calls that check drafts


def goes_back(decoder: Decoder) -> bool:
    """Whether its program can go back a few tokens, without reading the text again."""
    return not any(isinstance(part, DeltaRule) for part in decoder.recurrent_parts)


def forward_script(decoder: Decoder) -> list[Call]:
    """For XNNPACK's `forward`, which gives the last row of a call.

    Steps and prefills take turns, so each reads the other's entries and ends on a slot that nothing has written yet.
    The first prefill at each place is a whole prompt, from position 0.
    """
    calls = []
    for name, span in places(decoder, min(CPU_SPAN, decoder.context // 2)).items():
        prefill, decoding = f"{FORWARD}'s prefill {name}", f"{FORWARD}'s decoding {name}"
        calls.append(Call(prefill, 0, span.start + 1, last_only=True))
        if not goes_back(decoder):
            edges = [edge for edge in accumulate(ONWARD * len(span), initial=span.start + 1) if edge < span.stop]
            for start, end in pairwise([*edges, span.stop]):
                calls.append(Call(decoding if end - start == 1 else prefill, start, end, last_only=True))
            continue
        for turn, position in enumerate(span[1:]):
            if turn % 2 == 0:
                calls.append(Call(decoding, position, position + 1, last_only=True))
            else:  # half of these are longer than a draft
                length = 2 + turn // 2 % (2 * DRAFT)
                calls.append(Call(prefill, max(position + 1 - length, 0), position + 1, last_only=True))
    if not goes_back(decoder):
        return calls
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
