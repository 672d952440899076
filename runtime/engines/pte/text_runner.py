"""The contract of ExecuTorch's `TextLLMRunner`.

Its one method takes tokens int64 [1, N] and the first one's position int64 [1]. The cache is inside the program.
"""

from typing import Any

FORWARD = "forward"
# XNNPACK files also have this, for scoring and speculation. A third input says how many first tokens need no logits.
FORWARD_FROM = "forward_from"
DRAFT = 16  # for up to this many tokens, they give bit for bit what one call for each would
REACH = "get_reach"  # a constant: how far back from the furthest token read a call may start, unless it starts at 0
DRAFT_TABLE = "get_draft_table"  # a constant; see runtime/model/draft_table.py


def cache_name(layer: int, index: int) -> str:
    """By which an XNNPACK method gives a cache of one of its attentions: each head's keys, then each head's values."""
    return f"cache_{layer}_{index}"


def constant(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0]
