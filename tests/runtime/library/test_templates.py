"""Chat templates as data: what the export finds, and what the library then writes, against Transformers."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from export.app.chat_proof import compile_template
from export.app.index import write_index
from export.checks.tokenizer import ship_tokenizer
from native import native_chat
from runtime import bundle
from runtime.tokenizer.tokenizer import Tokenizer

ASK = "{% if add_generation_prompt %}<|turn|>bot:{% endif %}"
DATED = (
    "{% if messages[0].role != 'system' %}<s>100% on {{ strftime_now('%d %b %Y') }}{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content | trim }}<|done|>{% endfor %}" + ASK
)
FOLDED_SYSTEM = (
    "{% set lead = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role != 'system' %}<|turn|>{{ lead if loop.first }}{{ m.content.lstrip() }}<|done|>"
    "{% endfor %}" + ASK
)
THINKING = (
    "{% for m in messages %}<|turn|>{% if m.role == 'assistant' and '</think>' in m.content %}"
    "{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% else %}{{ m.content }}{% endif %}<|done|>{% endfor %}" + ASK
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}" + tiny.TEMPLATE
KEYWORD = "{% if messages[0].role == 'system' and '/quick' in messages[0].content %}Quick.{% endif %}" + tiny.TEMPLATE
NUMBERED = "{% for m in messages %}<|turn|>{{ loop.index }}{{ m.content }}<|done|>{% endfor %}" + ASK


def with_template(template):
    words = tiny.byte_tokenizer()
    words.chat_template = template
    if template == THINKING:
        words.add_tokens(["</think>"])
    return Tokenizer(words, (1, 3))


def shipped(source, folder, tokenizer):
    shutil.copy(source / "model.pte", folder)
    text = ship_tokenizer(tokenizer, folder, None)
    write_index(folder, bundle.read_manifest(source).target, tokenizer, text, compile_template(tokenizer))
    return folder


@pytest.mark.parametrize(("template", "system"), [(DATED, ""), (DATED, " Hm\u3000"), (FOLDED_SYSTEM, "Hm")])
def test_the_library_writes_the_ids_of_transformers(runner, endless_bundle, tmp_path, template, system):
    tokenizer, said = with_template(template), ["\u00a0 One\t", "二 "]
    turns = native_chat(
        [runner], shipped(endless_bundle, tmp_path, tokenizer), said, "--system", system, "--max_new_tokens", 4
    )
    messages = [{"role": "system", "content": system}] if system else []
    for message, turn in zip(said, turns, strict=True):
        messages.append({"role": "user", "content": message})
        assert turn["prompt"] == tokenizer.backend.apply_chat_template(messages, add_generation_prompt=True).input_ids
        messages.append({"role": "assistant", "content": turn["text"]})


def test_the_library_forgets_earlier_thinking_as_the_template_does(runner, endless_bundle, tmp_path):
    """The token that ends the thinking is spelled as the start of the model's own answer."""
    answer = native_chat([runner], shipped(endless_bundle, tmp_path, with_template(THINKING)), ["Hi"])[0]["text"][:9]
    tokenizer = with_template(THINKING)
    compiled = compile_template(tokenizer)
    assert (compiled.form.thinking_end, compiled.form.strips["after_thinking"].left) == ("</think>", ("\n",))
    index = tmp_path / bundle.INDEX
    end = json.dumps(answer[2:5])
    index.write_text(index.read_text().replace('"thinking_end": "</think>"', f'"thinking_end": {end}'))
    second = native_chat([runner], tmp_path, ["Hi", "And?"], "--max_new_tokens", 9)[1]
    remembered = answer.rpartition(answer[2:5])[2]
    assert tokenizer.backend.decode(second["prompt"]).startswith(f"<|turn|>Hi<|done|><|turn|>{remembered}<|done|>")


@pytest.mark.parametrize(
    ("template", "system", "export_says", "library_says"),
    [
        (NUMBERED, "", "depends on the message, or on its place", "Render chat_template.jinja in the app"),
        (tiny.TEMPLATE.replace("m.content", "m.content.replace('@me', 'I')"), "", "acts on '@me'", "'@me'"),
        ("{{ strftime_now('%Y') | int + 1 }}" + tiny.TEMPLATE, "", "computes with the date", "date"),
        (NO_SYSTEM, "Hm", "takes no system prompt", "Put that text in the first message"),
        (KEYWORD, "Be /quick", "refuses a system prompt that holds /quick", "acts on /quick"),
    ],
    ids=["numbered", "rewrites a message", "next year", "no system", "keyword"],
)
def test_what_cannot_be_data_is_named_and_refused(
    run, endless_bundle, tmp_path, template, system, export_says, library_says
):
    tokenizer = with_template(template)
    assert export_says in " ".join(compile_template(tokenizer).limits)
    refused = run(shipped(endless_bundle, tmp_path, tokenizer), "--chat", "--system", system, "--prompt", "Hi")
    assert refused.returncode == 2 and library_says in refused.stderr
    rendered = tokenizer.render_chat([{"role": "user", "content": "Hi"}])
    assert tiny.runner_result(run(tmp_path, "--prompt", rendered))["prompt"] == tokenizer.encode(rendered)


PLAIN, THINKER = with_template(tiny.TEMPLATE), with_template(THINKING)


@given(st.lists(st.sampled_from([*tiny.SPECIAL, "</think>", "<", "|", "<|", "s>", "done|>", " é"])).map("".join))
def test_a_message_stays_text_whatever_it_spells(message):
    for tokenizer in (PLAIN, THINKER):
        ids, empty = (tokenizer.encode_chat([{"role": "user", "content": text}]) for text in (message, ""))
        assert len(ids) == len(empty) + len(message.encode())  # a token for each byte
        assert tokenizer.backend.decode(ids) == tokenizer.render_chat([{"role": "user", "content": message}])
