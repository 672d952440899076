"""How much of each kind of text the built-in calibration has.

Rounding is fitted to the inputs that a layer was shown, and leaves its error in the directions that it was not. So a
kind of text that is left out loses several times as much as the rest, and a small share of it wins most of that back.
"""

import heapq
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from eval.languages import ENGLISH, LANGUAGES


class Form(Enum):
    PASSAGES = "passages"  # those of a file in texts/
    CHATS = "chats"  # likewise, in the model's chat template
    PROSE = "prose"  # which the model writes, from a few opening words
    ANSWERS = "answers"  # which the model gives to a file's questions


class Kind(NamedTuple):
    form: Form
    name: str = ENGLISH  # of its file in texts/


# Parts of the English share.
IN_ENGLISH = {
    Kind(Form.PASSAGES): 36,
    Kind(Form.PROSE): 20,
    Kind(Form.ANSWERS): 16,
    Kind(Form.CHATS, "chats"): 7,
    Kind(Form.CHATS, "tools"): 4,
    Kind(Form.PASSAGES, "code"): 10,
    Kind(Form.PASSAGES, "json"): 3,
    Kind(Form.PASSAGES, "arithmetic"): 4,
}
OTHER_LANGUAGES = 0.45  # their share of the whole
WIDELY_USED = ("de", "es", "fr", "ja", "ko", "pt", "ru", "zh")  # in apps; each counts double
NAMED_LANGUAGES = 0.6  # the share of those that the user names. The usual mix fills the rest
NAMED_ANSWERS = 0.2  # of a named language's share, the model's own answers


def shares(named: Sequence[str]) -> dict[Kind, float]:
    """They add up to 1."""
    counts = {code: 2 if code in WIDELY_USED else 1 for code in LANGUAGES if code != ENGLISH}
    usual = {kind: (1 - OTHER_LANGUAGES) * part / sum(IN_ENGLISH.values()) for kind, part in IN_ENGLISH.items()}
    usual |= {Kind(Form.PASSAGES, code): OTHER_LANGUAGES * n / sum(counts.values()) for code, n in counts.items()}
    if not named:
        return usual
    mixed = {kind: (1 - NAMED_LANGUAGES) * share for kind, share in usual.items()}
    for code in named:
        for form, part in ((Form.PASSAGES, 1 - NAMED_ANSWERS), (Form.ANSWERS, NAMED_ANSWERS)):
            mixed[Kind(form, code)] = mixed.get(Kind(form, code), 0) + NAMED_LANGUAGES * part / len(named)
    return mixed


def schedule(by_kind: dict[Kind, float], count: int) -> list[Kind]:
    """The kind of each sample. However few are taken from the start, they are as near to the shares as they can be.

    A kind's n-th sample is due at (n - 1/2) / its share, as seats are in the Sainte-Laguë method.
    """
    kinds = list(by_kind)
    due = (((n + 0.5) / by_kind[kind], index) for index, kind in enumerate(kinds) for n in range(count))
    return [kinds[index] for _, index in heapq.nsmallest(count, due)]


def ready_made(kind: Kind) -> Kind:
    """The most similar kind that the model need not write."""
    if kind == Kind(Form.ANSWERS):
        return Kind(Form.CHATS, "chats")
    return kind if kind.form is Form.CHATS else Kind(Form.PASSAGES, kind.name)
