"""Tokenizes a long text a chunk at a time, and gives exactly the ids of tokenizing it whole.

A tokenizer takes hundreds of bytes for each character that it is given. But no place is known to be safe for a cut:
a text may have no spaces, and many tokenizers add one at the start. So chunks overlap. The last characters of a chunk
are tokenized again by themselves, and if most of their ids come out the same, then where they start makes no
difference there. The next chunk starts with them, and takes over in their middle, far from either cut.
"""

from collections.abc import Callable, Iterable, Iterator

CHUNK = 2**16  # characters
OVERLAP = 2**12
SHIFTS = 130  # starts to try: in a run of one character, only one in each token's length is in step with the text
LEAST_IDS = 8  # in an overlap, for their agreement to mean anything

Encode = Callable[[str], list[int]]


def stream_ids(pieces: Iterable[str], encode: Encode) -> Iterator[int]:
    """The ids of the pieces, joined."""
    text, given, wanted = "", 0, CHUNK  # the first `given` ids of `text` are out already
    for piece in pieces:
        for start in range(0, len(piece), CHUNK):
            text += piece[start : start + CHUNK]
            if len(text) < wanted:
                continue
            ids = encode(text)
            overlap, count = find_overlap(text, ids, encode)
            if overlap:
                held_back = count // 2
                yield from ids[given:-held_back]
                text, given, wanted = overlap, count - held_back, CHUNK
            else:
                wanted = 2 * len(text)
    yield from encode(text)[given:]


def find_overlap(text: str, ids: list[int], encode: Encode) -> tuple[str, int]:
    """An end of the text that can start the next chunk, and its number of ids. Empty if there is none."""
    if text[-OVERLAP // 4 :].isspace():  # how a run of white space is split depends on what ends it
        return "", 0
    for shift in range(SHIFTS):
        overlap = text[-OVERLAP - shift :]
        alone = encode(overlap)
        compared = len(alone) * 3 // 4
        if len(alone) >= LEAST_IDS and alone[-compared:] == ids[-compared:]:
            return overlap, len(alone)
    return "", 0
