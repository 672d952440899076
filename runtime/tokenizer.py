"""A model's tokenizer, with its BOS rule, its stop tokens and its chat template."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from runtime.errors import Refusal
from runtime.files import read_json

Message = dict[str, Any]


@dataclass(frozen=True)
class Tokenizer:
    backend: Any  # a Transformers tokenizer
    stop_ids: tuple[int, ...]
    sentencepiece: bytes | None = None  # ExecuTorch's C++ tokenizer needs this, where the model has one
    rows: int = sys.maxsize  # of the model's embedding; an added token may have none, as Gemma 3's image token

    @cached_property
    def size(self) -> int:
        return min(max(self.backend.get_vocab().values()) + 1, self.rows)

    def __len__(self) -> int:
        return self.size

    @property
    def prefix(self) -> list[int]:
        """BOS, if this tokenizer starts a text with it."""
        bos = self.backend.bos_token_id
        return [bos] if self.backend("a").input_ids[0] == bos else []

    @property
    def can_chat(self) -> bool:
        return bool(self.backend.chat_template)

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone, without BOS."""
        ids = self.backend(text, add_special_tokens=False, verbose=False).input_ids
        if max(ids, default=0) >= self.rows:
            raise Refusal(f"The text holds {self.backend.decode(max(ids))}, a token that the model has no row for.")
        return ids

    def encode_chat(
        self, messages: Sequence[Message], ask: bool = True, tools: Sequence[dict[str, Any]] | None = None
    ) -> list[int]:
        """A conversation in the model's template; with `ask`, up to where its answer starts."""
        from jinja2 import TemplateError

        if not self.can_chat:
            raise Refusal("This model has no chat template. Give it plain text instead.")
        try:
            text = self.backend.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=ask)
            return self.encode(text)
        except TemplateError as error:
            raise Refusal(f"The model's chat template rejects these messages: {error}") from error

    def check_template(self) -> None:
        """Refuse a chat template that cannot render a plain question."""
        if self.can_chat:
            self.encode_chat([{"role": "user", "content": "Hello."}])

    def decode(self, ids: Iterable[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def save(self, folder: Path) -> None:
        from transformers import GenerationConfig

        self.backend.save_pretrained(folder)
        if self.sentencepiece:
            (folder / "tokenizer.model").write_bytes(self.sentencepiece)
        stops = list(self.stop_ids) or None
        GenerationConfig(bos_token_id=self.backend.bos_token_id, eos_token_id=stops).save_pretrained(folder)


def load_tokenizer(folder: Path) -> Tokenizer:
    from transformers import AutoTokenizer

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise Refusal(f"{folder} has no tokenizer. Put the model's tokenizer.json there.")
    try:
        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the Rust library raises bare Exceptions
        raise Refusal(f"Cannot read the tokenizer in {folder}: {str(error).splitlines()[0]}") from error
    # A chat model often ends its turn with a token that only one of these files lists.
    stops = [backend.eos_token_id]
    for path in (folder / "config.json", folder / "generation_config.json"):
        listed = read_json(path).get("eos_token_id") if path.exists() else None
        stops += listed if isinstance(listed, list) else [listed]
        if odd := [stop for stop in stops if stop is not None and type(stop) is not int]:
            raise Refusal(f"{path} must give eos_token_id as whole numbers, not {odd[0]!r}.")
    native = (folder / "tokenizer.model").read_bytes() if (folder / "tokenizer.model").exists() else None
    return Tokenizer(backend, tuple(dict.fromkeys(stop for stop in stops if stop is not None)), native)
