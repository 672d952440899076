"""The contract of ExecuTorch's `TextLLMRunner`.

Its one method takes tokens int64 [1, N] and the first one's position int64 [1]. The cache is inside the program.
"""

from typing import Any

FORWARD = "forward"
# XNNPACK files also have this, for scoring and speculation. A third input says how many first tokens need no logits.
FORWARD_FROM = "forward_from"
DRAFT = 16  # for up to this many tokens, they give bit for bit what one call for each would


def cache_name(index: int) -> str:
    """By which an XNNPACK method gives one of its caches. Layer i has keys 2i and values 2i + 1."""
    return f"cache_{index}"


def constant(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0]
