"""Options for the chat template, against Transformers' own rendering with the same keywords."""

import json
from dataclasses import replace

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from export import llama
from runtime import generate
from runtime.tokenizer.tokenizer import QUESTION, Tokenizer

TEMPLATE = (
    "{% macro show() %}{{ tools | tojson }}{% endmacro %}{% if tools %}<|turn|>system\n{{ show() }}<|done|>{% endif %}"
    + tiny.TEMPLATE
    + "{% if enable_thinking is defined and enable_thinking is false %}<think></think>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "now", "description": 'It\'s {{ 1 }} %} \\n "é"', "strict": None}}]


def tokenizer():
    words = tiny.byte_tokenizer()
    words.chat_template = TEMPLATE
    return words


def rendered(words, **options):
    return words.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True, **options)


@given(text=st.text(st.sampled_from("{}%#'\"\\\n\r\x00é🙂\u2028 n"), max_size=12))
def test_whatever_an_option_holds_stays_text(text):
    words, tools = tokenizer(), [{"name": text}]
    ours = replace(Tokenizer(words, ()), rows=tiny.TOKENS).with_template_options({"tools": tools})
    assert ours.render_chat([QUESTION]) == rendered(words, tools=tools)


def test_they_ship_as_the_templates_defaults(tmp_path, command):
    source, options = tiny.write_checkpoint(tmp_path / "float"), {"enable_thinking": False, "tools": TOOLS}
    tokenizer().save_pretrained(source)
    (tmp_path / "options.json").write_text(json.dumps(options), encoding="utf-8-sig")
    flags = "-qmode", "int8", "--effort", "none", "--chat_template_kwargs", tmp_path / "options.json"
    assert command(llama, "--model", source, "-o", tmp_path / "out", *flags)[0] == 0
    shipped = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert rendered(shipped) == rendered(tokenizer(), **options) != rendered(tokenizer())
    assert rendered(shipped, enable_thinking=True) == rendered(tokenizer(), tools=TOOLS)


@pytest.mark.parametrize(
    ("given", "cause"),
    [('{"enable_thinkng": false}', "enable_thinkng"), ("{a: 1}", "not valid JSON"), ("[]", "object")],
)
def test_an_option_that_cannot_work_is_refused(checkpoint, command, given, cause):
    status, _, errors = command(generate, checkpoint, "--chat", "--prompt", "Hi", "--chat_template_kwargs", given)
    assert status == 2 and cause in errors
