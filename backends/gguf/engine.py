"""Runs a GGUF file with llama.cpp, on this machine's CPU."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from backends.gguf import native
from backends.gguf.backend import NormalForm
from backends.gguf.installation import MISSING, find_llama_cpp
from backends.target import TextReading
from runtime.engines.engine import Engine
from runtime.system.child import Child
from runtime.system.errors import Refusal


class LlamaCppEngine(Engine):
    label = "in llama.cpp on this CPU"

    def __init__(self, path: Path) -> None:
        if (found := find_llama_cpp()) is None:
            raise Refusal(f"{MISSING}.\nOr give the bundle's quantized/ folder, which runs in PyTorch.")
        self.process = Child("llama.cpp")
        try:
            arguments = found.library, found.programs, path.resolve(), torch.get_num_threads()
            self.context, is_recurrent = self.call("start", *arguments)
        except BaseException:
            self.close()
            raise
        self.reach = 0 if is_recurrent else None

    def call(self, function: str, *arguments: object) -> Any:
        return self.process.call(f"{native.__name__}:{function}", *arguments)

    def run(self, tokens: Sequence[int]) -> Tensor:
        logits = self.call("run", self.position, list(tokens), False)
        return torch.frombuffer(logits, dtype=torch.float32).view(len(tokens), -1)

    def run_last(self, tokens: Sequence[int]) -> Tensor:
        return torch.frombuffer(self.call("run", self.position, list(tokens), True), dtype=torch.float32)

    def read_text(
        self, form: NormalForm | None, texts: Sequence[tuple[str, bool]], answers: Sequence[list[int]]
    ) -> TextReading:
        """With the file's own tokenizer. The texts are first put in `form`, as the app is told to do."""
        if form:
            texts = [(unicodedata.normalize(form, text), adds_bos) for text, adds_bos in texts]
        return TextReading(**self.call("read_text", texts, answers))

    def close(self) -> None:
        self.process.close()
