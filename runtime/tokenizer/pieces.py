"""SentencePiece's `tokenizer.model`: what Transformers misreads in it, and what it should not publish."""

from pathlib import Path
from typing import Any

from runtime.system.errors import Refusal

FIRST_WORD, OTHER_WORDS = "The", " list of 12 rivers, which nobody had checked, was still there on Thursday."
TRAINING_PATHS = {"trainer_spec": ("input", "model_prefix"), "normalizer_spec": ("normalization_rule_tsv",)}


def parse(content: bytes) -> Any:
    """None for a file of another kind. Llama 3's `tokenizer.model` is tiktoken's."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        return ModelProto.FromString(content)
    except DecodeError:
        return None


def convert(reader: Any, folder: Path, original: Path) -> Any:
    """The Transformers tokenizer for a folder with only that file, which is a copy of `original`.

    Transformers' classes take every such file for BPE with a space before the text, whatever it says.
    """
    from sentencepiece import SentencePieceProcessor
    from tokenizers.models import Unigram

    content = original.read_bytes()
    if (model := parse(content)) is None:
        return reader.from_pretrained(folder, trust_remote_code=False)
    if not model.pieces:
        raise Refusal(f"{original} holds no tokens. Copy it again.")
    settings = {} if model.normalizer_spec.add_dummy_prefix else {"add_prefix_space": False}
    converted, trained = reader.from_pretrained(folder, trust_remote_code=False, **settings), model.trainer_spec
    if trained.model_type == trained.UNIGRAM:
        scores = [(piece.piece, piece.score) for piece in model.pieces]
        converted.backend_tokenizer.model = Unigram(scores, trained.unk_id, trained.byte_fallback)

    native = SentencePieceProcessor(model_proto=content)
    expected = native.encode(FIRST_WORD + OTHER_WORDS)[len(native.encode(FIRST_WORD)) :]  # settings may drop the space
    if converted.encode(FIRST_WORD + OTHER_WORDS, add_special_tokens=False)[-len(expected) :] != expected:
        raise Refusal(f"Transformers reads {original} as other ids than SentencePiece does. Give a tokenizer.json.")
    return converted


def without_training_paths(content: bytes) -> bytes:
    """The trainer stores the paths of its corpus, its rules and its output. Encoding uses none of them."""
    if (model := parse(content)) is None:
        return content
    for spec, names in TRAINING_PATHS.items():
        for name in names:
            getattr(model, spec).ClearField(name)
    return model.SerializeToString()
