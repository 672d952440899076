"""The library's chats are those of `runtime.generate`, token for token."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import sentencepiece
import transformers

import tiny
from eval.text import BUILT_IN
from native import MESSAGES, SHIPPED, assert_same, native_chat, python_chat, write_bundle
from runtime.decoding.loop import Decoding
from runtime.decoding.sampling import Sampling
from runtime.fleet import damaged_files, read_fleet

TURN, DONE = 2, 3


@pytest.mark.parametrize("limit", [12, 100], ids=["short answers", "answers that outgrow their room"])
def test_a_chat_goes_on_past_the_context_from_the_shipped_files_alone(runner, chat_bundle, tmp_path, limit):
    for name in SHIPPED:
        shutil.copy(chat_bundle / name, tmp_path)
    turns = native_chat([runner], tmp_path, MESSAGES * 3, "--system", "Be <s> kind", "--max_new_tokens", limit)
    assert_same(turns, python_chat(chat_bundle, MESSAGES * 3, limit, "Be <s> kind"))
    assert sum(turn["dropped_turns"] for turn in turns) > 10 and "\ufffd" in turns[0]["text"]
    earlier = 0
    for turn in turns:  # only the template wrote control tokens
        earlier -= turn["dropped_turns"]
        assert [turn["prompt"].count(token) for token in (0, TURN, DONE)] == [1, 3 + 2 * earlier, 2 + 2 * earlier]
        earlier += bool(turn["text"])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.7, "seed": 5},
        {"temperature": 1.5, "top_p": 0.4},
        {"temperature": 0.9, "top_k": 7, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 2**31 - 1},
        {"repetition_penalty": 1.4},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_sampled_tokens_are_those_of_python(runner, chat_bundle, settings):
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    turns = native_chat([runner], chat_bundle, MESSAGES, "--max_new_tokens", 25, *flags)
    assert_same(turns, python_chat(chat_bundle, MESSAGES, 25, decoding=Decoding(Sampling(**settings))))
    assert turns[0]["text"] != python_chat(chat_bundle, MESSAGES[:1], 25)[0]["text"]


def test_with_sentencepieces_spaces_and_byte_tokens_the_chat_is_that_of_python(runner, tmp_path):
    """As Mistral's: a message's first word merges with the template's space, and an answer starts with a space."""
    source = tiny.write_checkpoint(tmp_path / "float", vocab_size=424, bos_token_id=1, eos_token_id=2)
    with tiny.editing(source) as model:
        model.lm_head.weight[:259] = 0  # it writes no byte token
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 420, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=BUILT_IN, model_prefix=tmp_path / "tokenizer", **options)
    words = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True)
    words.add_special_tokens({"additional_special_tokens": ["[INST]", "[/INST]"]})
    turn = "{{ '[INST] ' + m.content + '[/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}"
    words.chat_template = "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    words.save_pretrained(source)
    folder, messages = write_bundle(tmp_path), ["the [INST] a</s>", *MESSAGES] * 2
    turns = native_chat([runner], folder, messages, "--max_new_tokens", 6, "--temperature", 2, "--top_k", 20)
    assert_same(turns, python_chat(folder, messages, 6, decoding=Decoding(Sampling(2, top_k=20))))
    assert any(turn["text"].startswith(" ") for turn in turns[:-1])
    assert words.decode(turns[0]["prompt"], skip_special_tokens=True).strip() == messages[0]


def test_a_stored_fleet_still_ships_and_chats(runner):
    stored = Path(__file__).parents[2] / "fixtures" / "fleet-3"
    listed = read_fleet(stored)
    assert listed.targets == {"SM8650": ["SM8650"], "cpu": ["cpu"]}
    assert not [name for name in damaged_files(stored, listed) if name.startswith("ship/") and "SM8650" not in name]
    (turn,) = native_chat([runner], stored / "ship", [tiny.ECHO_PROMPT], "--max_new_tokens", 20)
    chat = [{"role": "user", "content": tiny.ECHO_PROMPT}]
    assert turn["prompt"] == tiny.byte_tokenizer().apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert turn["tokens"] == tiny.echo(turn["prompt"], 20)


def test_the_sources_generation_config_gives_the_defaults(runner, tmp_path):
    config = tiny.write_checkpoint(tmp_path / "float", vocab_size=tiny.TOKENS + 2000) / "generation_config.json"
    config.write_text(json.dumps({"do_sample": True, "temperature": 1.4, "repetition_penalty": 1.1, "top_p": None}))
    folder, sampling = write_bundle(tmp_path), Sampling(1.4, top_k=50, repetition_penalty=1.1)  # 50 is Transformers'
    turns = native_chat([runner], folder, MESSAGES, "--max_new_tokens", 25)
    assert_same(turns, python_chat(folder, MESSAGES, 25, decoding=Decoding(sampling)))


@pytest.mark.parametrize(
    ("mode", "model"),
    [
        *((mode, shape) for shape in tiny.RECURRENT.values() for mode in ("8da8w", "16a8w")),
        ("8da8w", {"family": "mistral", "sliding_window": 12}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["family"],
)
def test_state_that_cannot_go_back_is_right_after_a_dropped_turn(runner, tmp_path, mode, model):
    folder = write_bundle(tmp_path, 200, mode, printable=True, **model)
    turns = native_chat([runner], folder, MESSAGES, "--max_new_tokens", 6)
    assert_same(turns, python_chat(folder, MESSAGES, 6))
    assert turns[1]["cached"] > len(turns[0]["prompt"]) and any(turn["dropped_turns"] for turn in turns)


def test_on_the_emulator_a_chat_is_that_of_python_whether_or_not_memory_is_shared(runner, bundle, tmp_path):
    """The emulator has no shared memory. A stand-in for its allocator shows what a phone's would be asked for."""
    flags = "--max_new_tokens", 10, "--temperature", 9, "--top_p", 0.99, "--repetition_penalty", 1.2
    expected = python_chat(bundle[0], MESSAGES, 10, decoding=Decoding(Sampling(9, top_p=0.99, repetition_penalty=1.2)))
    assert_same(native_chat([runner], bundle[0], MESSAGES, *flags), expected)

    source, library = Path(__file__).with_name("shared_memory.c"), tmp_path / "libcdsprpc.so"
    subprocess.run(["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library], check=True)
    variables = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0", "LOG": str(tmp_path / "log")}
    assert_same(native_chat([runner], bundle[0], MESSAGES, *flags, **variables), expected)
    calls, caches = (tmp_path / "log").read_text().split(), 4
    assert calls == ["allocate", *["add"] * (caches + 2 * (4 + 1 + caches)), "free"]  # for each method: inputs, outputs
