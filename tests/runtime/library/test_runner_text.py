"""The runner prints a bundle's tokens through another tokenizer file, in which they are known pieces."""

import json
import subprocess
from pathlib import Path

import sentencepiece

from eval.text import BUILT_IN

PROGRAM = Path(__file__).parents[2] / "fixtures" / "format-1-xnnpack" / "model.pte"


def answer(runner, tokenizer):
    """The text and the ids."""
    words = [runner, PROGRAM, "--tokenizer", tokenizer, "--ids", "0,40", "--max_new_tokens", "6", "--stop", ""]
    text, _, report = subprocess.run(words, capture_output=True, check=True).stdout.rpartition(b"\n{")
    return text, json.loads(b"{" + report)["tokens"]


def test_sentencepieces_byte_tokens_are_printed_as_bytes(runner, tmp_path):
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=BUILT_IN, model_prefix=tmp_path / "pieces", **options)
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "pieces.model"))
    text, tokens = answer(runner, tmp_path / "pieces.model")
    spelled = bytes(int(pieces.id_to_piece(token)[1:-1], 16) for token in tokens if pieces.is_byte(token))
    assert spelled and text.decode() == spelled.decode(errors="replace")


def test_added_tokens_that_are_text_are_printed(runner, tmp_path):
    added = [{"id": index, "content": f"<{index}>", "special": False} for index in range(300)]
    content = {"added_tokens": added, "model": {"type": "BPE", "vocab": {"a": 300}, "merges": []}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    text, tokens = answer(runner, tmp_path / "tokenizer.json")
    assert text.decode() == "".join(f"<{token}>" for token in tokens)
