"""Keeps text that spells a control token, such as <|im_end|>, from becoming that token.

A mark goes after the first character of each such name, so the tokenizer does not find the name. Its last step before
BPE then cuts the text at each mark, and drops the mark. ExecuTorch's tokenizer has no switch for plain text, but it can
take that step too, so the host and the phone get the same ids. `runtime/library/text.cpp` puts in the marks there.
"""

import json
import re
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

MARK = "\ufdd1"  # a noncharacter, which Unicode sets aside for a program's own use


def markable(names: Iterable[str]) -> list[str]:
    """Some tokenizers add runs of whitespace as tokens. Those are ordinary text."""
    return [name for name in names if len(name) > 1 and name.strip()]


def with_marks(text: str, names: Iterable[str]) -> str:
    for name in names:
        if name in text:
            text = re.sub(f"(?={re.escape(name)})(.)", rf"\1{MARK}", text, flags=re.DOTALL)
    return text


def byte_level_spelling(text: str) -> str:
    from tokenizers.pre_tokenizers import ByteLevel

    return ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def spelled_mark(pre_tokenizer: object) -> str:
    """The mark as it comes out of this pre-tokenizer, which is given as in a tokenizer.json."""
    return byte_level_spelling(MARK) if '"ByteLevel"' in json.dumps(pre_tokenizer) else MARK


def cutting_at_marks(backend: Any) -> Any:
    """A copy of a Transformers tokenizer, with that last step."""
    from tokenizers.pre_tokenizers import Sequence, Split

    backend = deepcopy(backend)
    core = backend.backend_tokenizer
    steps = [core.pre_tokenizer] if core.pre_tokenizer else []
    mark = spelled_mark([json.loads(step.__getstate__()) for step in steps])
    core.pre_tokenizer = Sequence([*steps, Split(mark, "removed")])
    return backend
