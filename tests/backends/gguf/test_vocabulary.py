"""Tokenizers of each kind, trained here, against llama.cpp's reading of the file."""

import json
import unicodedata
from dataclasses import replace
from functools import partial

import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import tiny
from backends.gguf.engine import LlamaCppEngine
from backends.gguf.vocabulary import WORD_RULES, describe_tokenizer
from backends.gguf.writer import write_gguf
from eval.text import BUILT_IN
from export import api
from export.checks.program_text import verify_text
from export.checks.tokenizer import SAMPLES
from runtime.system.errors import Refusal

ROWS = 1024
TEXTS = [BUILT_IN.read_text()[:4000], *SAMPLES * 3]
RULES = {name: patterns for patterns, name in WORD_RULES.items()}
APPROXIMATED = ("tekken", "gpt-4o")  # there, a combining mark ends a word


def byte_level(patterns, normalizer=None):
    backend = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.normalizer, backend.decoder = normalizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=ROWS, special_tokens=tiny.SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator(TEXTS, trainer)
    return backend


def sentencepiece(adds_space):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    names = [*tiny.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trained.train_from_iterator(TEXTS[:1], trainers.BpeTrainer(vocab_size=ROWS, special_tokens=names))
    model = json.loads(trained.to_str())["model"]
    backend = Tokenizer(models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    backend.add_special_tokens(tiny.SPECIAL)
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁")] * adds_space + [normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    model = api.load(tiny.write_checkpoint(tmp_path_factory.mktemp("float"), vocab_size=ROWS), 32)

    def with_backend(backend):
        settings = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "chat_template": tiny.TEMPLATE}
        wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
        return replace(model, tokenizer=replace(model.tokenizer, backend=wrapped))

    return with_backend


def mismatches(model, tmp_path, checked=None):
    program = write_gguf(model, tmp_path / "model.gguf")
    with LlamaCppEngine(tmp_path / "model.gguf") as engine:
        return verify_text((checked or model).tokenizer, partial(engine.read_text, program.normal_form)).mismatches


@pytest.mark.parametrize("name", [name for name in RULES if name not in APPROXIMATED])
def test_each_rule_for_words_is_the_one_that_llama_cpp_has_by_that_name(name, model_with, tmp_path, llama_cpp):
    assert mismatches(model_with(byte_level(RULES[name])), tmp_path) == ()


@pytest.mark.parametrize("name", APPROXIMATED)
def test_a_rule_that_llama_cpp_only_approximates_is_reported(name, model_with, tmp_path, llama_cpp):
    model = model_with(byte_level(RULES[name]))
    assert "gives other ids" in mismatches(model, tmp_path)[0]
    texts = ["".join(letter for letter in text if unicodedata.category(letter)[0] != "M") for text in TEXTS]
    with LlamaCppEngine(tmp_path / "model.gguf") as engine:
        reading = engine.read_text(None, [(text, False) for text in texts], [])
    assert reading.ids == list(map(model.tokenizer.encode, texts))


@pytest.mark.parametrize("adds_space", [False, True])
def test_sentencepiece(adds_space, model_with, tmp_path, llama_cpp):
    assert mismatches(model_with(sentencepiece(adds_space)), tmp_path) == ()


def test_the_app_is_told_of_a_normal_form(model_with, tmp_path, llama_cpp):
    model = model_with(byte_level(next(iter(WORD_RULES)), normalizers.NFC()))
    assert mismatches(model, tmp_path) == ()
    assert "NFC" in dict(write_gguf(model, tmp_path / "model.gguf").rows())["The app must"]


def test_another_rule_and_a_stop_with_no_place_are_found(model_with, tmp_path, llama_cpp):
    model = model_with(sentencepiece(True))
    assert "gives other ids" in mismatches(model, tmp_path, model_with(sentencepiece(False)))[0]
    many_stops = replace(model, tokenizer=replace(model.tokenizer, stop_ids=(1, 3, 0, 2)))
    assert mismatches(many_stops, tmp_path) == ("would not stop at token 2",)


def test_stops_that_llama_cpp_would_add_by_name_are_prevented_or_reported(model_with, tmp_path, llama_cpp):
    backend = tiny.byte_tokenizer().backend_tokenizer
    backend.add_tokens(["<|fim_pad|>"])
    assert mismatches(model_with(backend), tmp_path) == ()
    backend.add_tokens(["<|file_sep|>"])
    assert mismatches(model_with(backend), tmp_path) == (f"would stop at the ordinary token {tiny.TOKENS + 1}",)


def test_rules_that_llama_cpp_lacks_are_refused(model_with):
    for backend, words in (
        (byte_level([r"\w+"]), "pattern for words"),
        (byte_level(next(iter(WORD_RULES)), normalizers.Lowercase()), "Lowercase"),
        (Tokenizer(models.WordLevel({"a": 0}, "a")), "WordLevel"),
    ):
        with pytest.raises(Refusal, match=words):
            describe_tokenizer(model_with(backend).tokenizer)
