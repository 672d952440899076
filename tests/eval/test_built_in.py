"""The languages' codes, and the built-in check texts on any tokenizer."""

import tomllib
from dataclasses import astuple
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import models

import tiny
from eval import built_in
from eval.answers import check_answers
from eval.languages import LANGUAGES
from eval.metrics import score, score_each
from eval.questions import Question
from export import api
from runtime.engines.engine import PIECE, Engine
from runtime.engines.pytorch.eager import EagerEngine
from runtime.tokenizer.tokenizer import Tokenizer

ROOT = Path(__file__).parents[2]
FILES = [*map(built_in.language_file, LANGUAGES), *(built_in.FOLDER / name for name in built_in.KINDS)]
REFUSING = "{% for m in messages if m.role not in ROLES %}{{ raise_exception('No.') }}{% endfor %}" + tiny.TEMPLATE
WITH_TOOLS = "{{ tools | tojson }}{% for m in messages %}<|turn|>{{ m.content }}{{ m.tool_calls }}{% endfor %}"


def tokenizer_with(template):
    backend = tiny.byte_tokenizer()
    backend.chat_template = template
    return Tokenizer(backend, ())


@pytest.mark.parametrize(
    "given", ["zh,de,pt", "DE zh_CN, pt-BR,de", ["German", "portuguese,zh-Hans-CN"], ("pt", "de_DE.UTF-8", "Mandarin")]
)
def test_languages_are_read_however_they_are_written(given):
    assert api.Recipe(languages=given).languages == ("de", "pt", "zh")


def test_an_unknown_language_is_refused_with_the_codes_and_a_remedy():
    with pytest.raises(api.Refusal, match=r"(?s)'sv'.*ar, de, en.*--calibration_data.*--text"):
        api.Recipe(languages="de,sv")
    with pytest.raises(api.Refusal, match="names no language"):
        api.Recipe(languages=",")


def test_every_text_is_long_enough_and_is_package_data():
    patterns = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]["eval"]
    assert set(FILES) == {path for pattern in patterns for path in (ROOT / "eval").glob(pattern)}
    assert all(len(built_in.language_file(code).read_bytes()) > 2400 for code in LANGUAGES)


@pytest.mark.parametrize(
    ("template", "is_chat"),
    [
        (None, False),
        (tiny.TEMPLATE, True),  # it silently leaves out tools and calls
        (WITH_TOOLS, True),
        (REFUSING.replace("ROLES", "['user', 'assistant']"), True),
        (tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), True),
        (REFUSING.replace("ROLES", "['user']"), False),
    ],
)
def test_a_chat_keeps_its_system_prompt_and_its_calls_whatever_the_template(template, is_chat, monkeypatch):
    tokenizer = tokenizer_with(template)
    for context in (8, 32):
        assert all(1 < len(built_in.opening(tokenizer, path, context)) <= context for path in FILES)
    monkeypatch.setattr(built_in, "CHAT_OPENING_TOKENS", 1024)  # as much text, in tokens of one byte
    for name, words in {"chat.json": ["You are Fern", "canes"], "tools.json": ["Find a free", "Mill Lane"]}.items():
        text = tokenizer.backend.decode(built_in.opening(tokenizer, built_in.FOLDER / name, 1024))
        assert all(word in text for word in words) and ("<|turn|>" in text) == is_chat


def test_a_tokenizer_that_cannot_write_a_text_gives_it_no_window():
    for model in (models.BPE({"~": 0}, []), models.WordLevel({"~": 0}, unk_token="missing")):
        tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=Backend(model)), ())
        assert built_in.opening(tokenizer, built_in.language_file("th"), 64) == []


def test_windows_that_are_read_side_by_side_score_as_each_does_alone(checkpoint, tmp_path):
    other = tiny.write_checkpoint(tmp_path, seed=1)
    engine, reference = (EagerEngine(api.load(source, 256).decoder) for source in (checkpoint, other))
    windows = [tiny.random_tokens(length, seed=length).tolist() for length in (128, 2, 256, 77, 128, 200)]
    for window, got in zip(windows, score_each(engine, windows, reference, tiny.TOKENS), strict=True):
        alone = score(engine, [window], reference, tiny.TOKENS)
        assert astuple(got)[:5] == pytest.approx(astuple(alone)[:5], rel=1e-4)


def test_long_prompts_get_the_answers_that_each_gets_alone(tmp_path, monkeypatch):
    model = api.load(tiny.write_checkpoint(tmp_path, printable=True, max_position_embeddings=1024), 1024)
    questions = [Question("", tiny.random_tokens(length, seed=length).tolist()) for length in (PIECE + 200, 30)]
    together = check_answers(model, EagerEngine(model.decoder), questions)
    monkeypatch.setattr(EagerEngine, "write", Engine.write)
    alone = [check_answers(model, EagerEngine(model.decoder), [question]).answers[0] for question in questions]
    assert together.answers == alone
