import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import tokenizers
import transformers
from tokenizers import pre_tokenizers

import tiny
from backends.qnn.stock_runner import WITHOUT_WINDOW_MASK
from eval.answers import check_answers
from export.calibration.mix import Form, Kind
from export.calibration.self_written import write_samples
from export.checks.tokenizer import ship_tokenizer
from runtime.checkpoint.load import load_model
from runtime.engines.pytorch.eager import EagerEngine
from runtime.system.errors import Refusal
from runtime.tokenizer import chat_template
from runtime.tokenizer.tokenizer import load_tokenizer

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def folder(tmp_path):
    tiny.byte_tokenizer().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return load_tokenizer(folder)


def test_the_ids_are_those_of_the_file_whatever_class_the_settings_name(folder, tmp_path):
    content = json.loads((folder / "tokenizer.json").read_text())
    content["model"]["vocab"]["ĊĊ"], content["model"]["merges"] = tiny.TOKENS, [["Ċ", "Ċ"]]
    core = tokenizers.Tokenizer.from_str(json.dumps(content))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), core.pre_tokenizer])
    core.save(str(folder / "tokenizer.json"))
    update(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    ids = core.encode("a\n\n1", add_special_tokens=False).ids
    assert tiny.TOKENS in ids and load_tokenizer(folder).encode("a\n\n1") == ids
    load_tokenizer(folder).save(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").encode("a\n\n1") == [0, *ids]


def test_a_byte_order_mark_changes_nothing(folder):
    expected = load_tokenizer(folder).encode_chat(HI)
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert load_tokenizer(folder).encode_chat(HI) == expected


def test_no_private_setting_is_saved(folder, tmp_path):
    keys = ("token", "hf_token", "name_or_path", "_name_or_path", "vocab_file", "cache_dir", "anything")
    update(folder / "tokenizer_config.json", **dict.fromkeys(keys, "/secret"), auto_map={"AutoModel": "secret.Code"})
    load_tokenizer(folder).save(tmp_path / "saved")
    saved = "".join(path.read_text() for path in (tmp_path / "saved").iterdir())
    assert "secret" not in saved and str(tmp_path) not in saved
    assert load_tokenizer(tmp_path / "saved").encode_chat(HI) == tiny.byte_tokenizer().apply_chat_template(
        HI, add_generation_prompt=True, return_dict=False
    )


@pytest.mark.parametrize(
    ("turn", "stops"),
    [
        ("<|turn|>{{ m.content }}<|done|>", (1, 3)),
        ("{{ m.content }} <|done|>\n", (1, 3)),
        ("<|turn|>{{ m.content }}\n", (1, 2)),  # the next turn's opening is all that ends an answer
        ("{{ m.role }}: {{ m.content }}\n", (1,)),
    ],
)
def test_the_token_that_ends_the_templates_answer_is_a_stop(folder, turn, stops):
    assert with_template(folder, "{% for m in messages %}" + turn + "{% endfor %}").stop_ids == stops


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|turn|><say>{{ m.content | tojson }}</say><|done|>{% endfor %}",
        "{% if messages[-1].role != 'user' %}{{ raise_exception('No.') }}{% endif %}" + tiny.TEMPLATE,
    ],
)
def test_it_is_found_after_a_wrapped_answer_and_in_a_template_that_must_end_with_a_question(folder, template):
    assert with_template(folder, template).stop_ids == (1, 3)


def test_a_template_that_drops_the_users_words_is_refused(folder):
    with pytest.raises(Refusal, match="leaves out the user's words"):
        with_template(folder, "{% for m in messages %}<|turn|>{{ m.value }}<|done|>{% endfor %}").check_template()


def test_a_stop_needs_a_row_but_no_token(folder):
    update(folder / "config.json", eos_token_id=[-1, 262, 9000])
    tokenizer = replace(load_tokenizer(folder), rows=288)
    assert tokenizer.stop_ids == (1, 262, 3) and len(tokenizer) == 263


def test_a_template_is_rendered_as_transformers_renders_it(folder):
    template = """{{ bos_token }}{% set seen = namespace(count=0) %}
    {% if tools %}{{ tools | tojson(indent=2) }}{% endif %}
    {% for m in messages %}
        {% if m.role == 'system' %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}
        {% generation %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{% endgeneration %}
    {% endfor %}
    {{ dict(n=seen.count) }} {{ strftime_now('%%') }} {{ add_generation_prompt }} {{ documents }}{{ eos_token }}
    """
    call = {"type": "function", "function": {"name": "<é>", "arguments": {"b": 1, "a": None}}}
    messages = [{"role": "system", "content": "No"}, *HI, {"role": "assistant", "content": None, "tool_calls": [call]}]
    expected = tiny.byte_tokenizer().apply_chat_template(messages, [call], chat_template=template, tokenize=False)
    assert with_template(folder, template).render_chat(messages, ask=False, tools=[call]) == expected


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{# #} ", "renders nothing"),
        ("{{ raise_exception('Not so') }}", "Not so"),
        ("{{ 1 // 0 }}", "by zero"),
        ("{% if %}", "Expected an expression"),
        ("{{ '\\ud83d' }}", "surrogates"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ 'a' * 10**10 }}", "GiB of memory"),
        ("{{ 'a' * 10**6 }}", "characters"),
    ],
)
def test_a_bad_template_is_refused_and_plain_text_still_works(folder, template, cause):
    tokenizer = with_template(folder, template)
    assert len(tokenizer.encode("Hi")) == 2
    with pytest.raises(Refusal, match=cause):
        tokenizer.check_template()


def test_an_endless_template_is_stopped_off_the_main_thread_too():
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    with ThreadPoolExecutor() as pool, pytest.raises(Refusal, match="runs for over"):
        pool.submit(chat_template.render, endless, {}).result()
    assert chat_template.render("{{ text }}", {"text": "long " * 10**6}) == "long " * 10**6


def test_named_templates_need_a_default(folder, tmp_path):
    (folder / "chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    update(folder / "tokenizer_config.json", chat_template=named)
    load_tokenizer(folder).save(tmp_path / "saved")
    saved = load_tokenizer(tmp_path / "saved")
    assert (saved.render_chat(HI), saved.render_chat(HI, tools=[{"name": "f"}])) == ("plain", "tools")
    update(folder / "tokenizer_config.json", chat_template=named[:1])
    with pytest.raises(Refusal, match="none is the default"):
        load_tokenizer(folder).check_template()


def test_a_template_that_demands_a_system_message_gets_one(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('System first') }}{% endif %}"
    (source / "chat_template.jinja").write_text(demand + tiny.TEMPLATE)
    model = load_model(str(source), 128)
    model.tokenizer.check_template()
    assert model.tokenizer.decode(write_samples(model, [Kind(Form.ANSWERS)], 64, seed=0)[0].tolist()).startswith(
        "system\n"
    )
    assert check_answers(model, EagerEngine(model.decoder)).answers
    assert ship_tokenizer(model.tokenizer, tmp_path, WITHOUT_WINDOW_MASK).gaps() == []
