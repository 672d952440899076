"""Opens a tokenizer that comes as one file: SentencePiece, Llama 3's tiktoken ranks, or `tokenizer.json`."""

import base64
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal
from runtime.system.files import read_text
from runtime.tokenizer import pieces
from runtime.tokenizer.tokenizer import STARTS, STOPS, Tokenizer, load_tokenizer

# Llama 3's file holds only the ranks. Its 256 special tokens follow them; the rest are reserved.
LLAMA3_SPECIAL = {0: "begin_of_text", 1: "end_of_text", 4: "finetune_right_pad_id", 6: "start_header_id"}
LLAMA3_SPECIAL |= {7: "end_header_id", 8: "eom_id", 9: "eot_id", 10: "python_tag"}
LLAMA3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{{ '\\n\\n' }}{% endif %}"
)


def by_name(backend: Any, **settings: Any) -> Tokenizer:
    from transformers import PreTrainedTokenizerFast

    starts, stops = ([name for name in names if backend.token_to_id(name) is not None] for names in (STARTS, STOPS))
    special = {"bos_token": next(iter(starts), None), "eos_token": next(iter(stops), None)}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, **special, **settings)
    return Tokenizer(wrapped, tuple(map(backend.token_to_id, stops)))


def from_json(path: Path) -> Tokenizer:
    import tokenizers

    if path.name == "tokenizer.json" and path.with_name("tokenizer_config.json").exists():
        return load_tokenizer(path.parent)
    return by_name(tokenizers.Tokenizer.from_str(read_text(path)))


def from_tiktoken(path: Path) -> Tokenizer:
    from transformers.convert_slow_tokenizer import TikTokenConverter

    words = read_text(path).split()
    ranks = {base64.b64decode(token): int(rank) for token, rank in zip(words[::2], words[1::2], strict=True)}
    reserved = (f"reserved_special_token_{number}" for number in range(256))
    special = [f"<|{LLAMA3_SPECIAL.get(index) or next(reserved)}|>" for index in range(256)]
    converter = TikTokenConverter(extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda _: ranks  # tiktoken's own reader caches by file name, and so goes stale
    return by_name(converter.converted(), add_bos_token=True, chat_template=LLAMA3_TEMPLATE)


def from_sentencepiece(path: Path) -> Tokenizer:
    from sentencepiece import SentencePieceProcessor
    from transformers import LlamaTokenizer

    SentencePieceProcessor(str(path))  # Transformers would make an empty tokenizer of a file that it cannot read
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder) / "tokenizer.model")
        tokenizer = by_name(pieces.convert(LlamaTokenizer, Path(folder), path).backend_tokenizer, add_bos_token=True)
    return replace(tokenizer, sentencepiece=path.read_bytes())


def load_tokenizer_file(path: Path) -> Tokenizer:
    if not path.is_file():
        raise Refusal(f"{path} is not a file. Give -t the model's tokenizer.model or tokenizer.json.")
    ranked = re.search(rb"^\W*[A-Za-z0-9+/=]+ 0\r?\n", path.read_bytes()[:64])  # Meta calls both kinds tokenizer.model
    try:
        return (from_json if path.suffix == ".json" else from_tiktoken if ranked else from_sentencepiece)(path)
    except Refusal:
        raise
    except Exception as error:  # the Rust library raises bare Exceptions
        raise Refusal(f"{path} is not a whole SentencePiece, tiktoken or tokenizer.json file.") from error
