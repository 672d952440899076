"""Drives a `.pte` as ExecuTorch's `TextLLMRunner` does.

Its one method takes tokens int64 [1, N] and the first one's position int64 [1]. The cache is inside the program.
"""

from typing import Any

import torch

FORWARD = "forward"


def constant(program: Any, name: str) -> Any:
    return program.load_method(name).execute([])[0]


class ForwardProgram:
    def __init__(self, program: Any) -> None:
        self.program, self.method = program, program.load_method(FORWARD)
        self.chunk: int = self.method.metadata.input_tensor_meta(0).sizes()[1]
        self.context: int = constant(program, "get_max_context_len")

    def call(self, tokens: list[int], start: int) -> list[torch.Tensor]:
        return self.method.execute([torch.tensor([tokens]), torch.tensor([start])])
