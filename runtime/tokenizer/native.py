"""Reads a tokenizer file with ExecuTorch's C++ library, as the stock runners do. Runs in a child process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Reading:
    ids: list[list[int]]  # for each text
    streamed: list[str]  # for each answer, decoded one token at a time
    first_ids: list[int]  # for each name, the id that a runner takes for it
    eos: int  # the library's guess
    size: int


def read(
    path: Path, texts: Sequence[tuple[str, bool]], answers: Sequence[Sequence[int]], names: Sequence[str]
) -> Reading:
    """Each text comes with whether to ask for BOS."""
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    native = CppHFTokenizer() if path.suffix == ".json" else CppSPTokenizer()
    native.load(str(path))

    def token_bytes(token: int) -> bytes:
        if token >= native.vocab_size():  # the SentencePiece reader would crash
            return b""
        try:
            return native.decode(token).encode()
        except UnicodeDecodeError as part_of_a_character:
            return part_of_a_character.object

    return Reading(
        ids=[native.encode(text, 1 if bos else 0, 0) for text, bos in texts],
        streamed=[b"".join(map(token_bytes, answer)).decode(errors="replace") for answer in answers],
        first_ids=[native.encode(name, 0, 0)[0] for name in names],
        eos=native.eos_tok(),
        size=native.vocab_size(),
    )
