"""The C++ runner, built here, on the real HTP emulator and the real XNNPACK."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import tiny
from backends.catalog import find_backend
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import build_program, compile_program
from export import api
from runtime.decoding.loop import generate
from runtime.engines.runnable import Runnable
from tiny import runner_result as result


def greedy(engine, prompt, count):
    """Past stop tokens."""
    engine.rewind()
    tokens = [int(engine.feed(prompt)[-1].argmax())]
    while len(tokens) < count and engine.position < engine.context:
        tokens.append(int(engine.feed(tokens[-1:])[-1].argmax()))
    return tokens


def test_cpp_python_and_eager_give_the_same_greedy_tokens(echo_bundle, run):
    """The answer repeats the ends of two prefill chunks, and then the entries that decoding wrote."""
    manifest = json.loads((echo_bundle / "manifest.json").read_text())
    compiled, eager = Runnable(str(echo_bundle)), Runnable(str(echo_bundle / "quantized"))
    prompt = eager.tokenizer.encode_chat([{"role": "user", "content": "Say which runner is right. " * 2}])
    expected = tiny.echo(prompt, 24)
    assert 0 < len(prompt) - manifest["target"]["prefill_len"] < sum(tiny.ECHO_LAGS)
    assert tiny.margin(api.load(echo_bundle / "quantized").decoder, prompt, expected) > tiny.CLEAR_MARGIN

    arguments = "--ids", prompt, "--stop", manifest["stop_tokens"], "--max_new_tokens", 24
    native = json.loads(run(echo_bundle / "emulator.pte", *arguments).stdout)  # nothing else is on stdout
    assert (native["tokens"], native["end"]) == (expected, "limit")
    for model in (compiled, eager):
        with model.start() as engine:
            assert list(generate(engine, model.tokenizer, prompt, 24)) == expected
    assert 0 < native["decode_model_s"] <= native["decode_s"]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tiny.write_checkpoint(
        tmp_path_factory.mktemp("gemma"), "gemma3_text", num_attention_heads=2, **tiny.WINDOWED
    )
    with torch.no_grad():
        return tiny.quantized(folder, 40, kv_bits=16, effort="none")


# One token; a padded chunk; a chunk and one token; a chunk that ends past C - N; no room for a chunk; all of C.
@pytest.mark.parametrize(
    ("prefill", "lengths"), [(16, [1, 9, 17, 30, 35, 40]), (1, [9, 35])], ids=["concat", "inplace"]
)
def test_shards_a_window_and_a_16_bit_cache_match_python(windowed, run, tmp_path, prefill, lengths):
    compile_program(build_program(windowed, prefill, [range(1), range(1, 2)]), "SM8650", tmp_path / "a.pte")
    with QnnEngine(tmp_path / "a.pte") as engine:
        for length in lengths:
            prompt = tiny.random_tokens(length, seed=length).tolist()
            process = run(tmp_path / "a.pte", "--ids", prompt, "--stop", "", "--max-new-tokens", 12)
            assert result(process)["tokens"] == greedy(engine, prompt, 12)
            full = length + 11 > 40
            assert result(process)["end"] == ("context" if full else "limit")
            assert ("The context is full" in process.stderr) == full


def test_any_stop_token_ends_the_answer(bundle, run):
    arguments = bundle[0] / "emulator.pte", "--ids", [0, 40, 41], "--max_new_tokens", 6, "--stop"
    tokens = result(run(*arguments, ""))["tokens"]
    stopped = result(run(*arguments, [287, tokens[3]]))
    assert (stopped["tokens"], stopped["end"]) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


def test_text_is_read_and_written_as_python_does(bundle, run):
    folder, text = bundle[0], "Café, 'tea' & <|turn|>"
    arguments = "--tokenizer", folder / "tokenizer.json", "--ids", [0], "--prompt", text, "--max_new_tokens", 8
    process = run(folder / "emulator.pte", *arguments)
    tokenizer, native = Runnable(str(folder)).tokenizer, result(process)
    assert native["prompt"] == [0, *tokenizer.encode(text)]
    assert process.stdout.rpartition("\n{")[0] == tokenizer.decode(native["tokens"])


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    """Written in a child, since the llama:: operators are registered for a whole process."""
    folder = tmp_path_factory.mktemp("toys")
    subprocess.run([sys.executable, Path(__file__).with_name("toy_forward.py"), folder], check=True)
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", ["dynamic.pte", "static.pte"])
def test_a_forward_method_gives_its_eager_tokens(toys, run, name):
    folder, expected = toys
    assert expected["margin"] > tiny.FLOAT_MARGIN
    process = run(folder / name, "--ids", expected["prompt"], "--stop", "")
    tokens = expected["tokens"]
    assert (result(process)["tokens"], result(process)["end"]) == (tokens, "context") and len(set(tokens)) > 4
    stopped = result(run(folder / name, "--ids", expected["prompt"]))
    assert (stopped["tokens"], stopped["end"]) == (tokens[: tokens.index(expected["stop"]) + 1], "stop")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"llama::custom_sdpa", b"llama::absent_sdpa", "llama::absent_sdpa.out"),
        (b"get_max_seq_len", b"get_nothing_new", "has neither"),
    ],
)
def test_a_program_that_cannot_run_is_refused_by_name(toys, run, tmp_path, old, new, message):
    (tmp_path / "a.pte").write_bytes((toys[0] / "static.pte").read_bytes().replace(old, new))
    process = run(tmp_path / "a.pte", "--ids", 1)
    assert process.returncode == 2 and message in process.stderr.partition("error: ")[2]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("emulator.pte", ["--ids", [5] * 161], "161 tokens, but the context holds 160"),
        ("emulator.pte", ["--ids", [5, 288]], "id 288"),
        ("emulator.pte", ["--ids", "5,x"], "'x'"),
        ("emulator.pte", ["--ids", 5, "--max_new_tokens", 0], "above 0"),
        ("emulator.pte", ["--prompt", "Hello"], "needs --tokenizer"),
        ("emulator.pte", [], "empty"),
        ("manifest.json", ["--ids", 5], "Cannot open"),
        ("absent.pte", ["--ids", 5], "not a file"),
    ],
)
def test_bad_input_is_refused(bundle, run, name, arguments, message):
    process = run(bundle[0] / name, *arguments)
    assert (process.returncode, process.stdout) == (2, "") and message in process.stderr.partition("error: ")[2]


@pytest.mark.parametrize("scheme", ["16a8w", "8da8w"])
@pytest.mark.parametrize("family", [*tiny.RECURRENT.values(), tiny.GEMMA_4], ids=lambda shape: shape["family"])
def test_with_recurrent_state_or_shared_caches_it_writes_what_python_does(run, tmp_path, family, scheme):
    """The prompt ends in a padded chunk, and the text at the end of the context."""
    source = tiny.write_checkpoint(tmp_path / "float", **family)
    model = tiny.quantized(source, 64, quantization_mode=scheme, effort="none")
    target = tiny.settings(quantization_mode=scheme).target
    program, prompt = target.lower(model, tmp_path, True), tiny.random_tokens(37).tolist()
    path = tmp_path / program.host_file
    with find_backend(program.backend).engine(path) as engine:
        expected = list(generate(engine, replace(model.tokenizer, stop_ids=()), prompt, 99))
    assert tiny.runner_result(run(path, "--ids", prompt, "--stop", "", "--max_new_tokens", 99))["tokens"] == expected
