"""Trees of drafts and shorter contexts, in the C++ runner and in Python, on the real HTP emulator and on XNNPACK."""

from dataclasses import replace

import pytest
import torch

import tiny
from backends.qnn.contract import Shape, lookahead_names
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import build_program, compile_program
from backends.xnnpack.engine import XnnpackEngine
from backends.xnnpack.target import XnnpackTarget
from export.calibration.drafts import draft_table
from runtime.decoding.loop import Decoding, generate
from runtime.decoding.sampling import Sampling

CONTEXT, CHUNK = 96, 24
FURTHER = [Shape(16, CONTEXT), Shape(16, 48), Shape(CHUNK, 48)]


@pytest.fixture(scope="module", params=["llama", "gemma3_text"])
def program(request, tmp_path_factory):
    """A tokenizer that never stops, and a file that holds every method with weights of its own."""
    folder = tmp_path_factory.mktemp("drafts")
    window = tiny.WINDOWED | {"sliding_window": 30} if request.param != "llama" else {}
    source = tiny.write_checkpoint(folder, request.param, num_attention_heads=2, **window)
    with torch.no_grad():
        model = tiny.quantized(source, CONTEXT, effort="none")
        model = replace(model, drafts=draft_table(model, tiny.random_tokens(32, 64)))
    compile_program(build_program(model, CHUNK, further=FURTHER), "SM8650", folder / "a.pte")
    with QnnEngine(folder / "a.pte") as engine:
        yield replace(model.tokenizer, stop_ids=(), rows=len(model.tokenizer)), engine


def written(program, prompt, decoding):
    tokenizer, engine = program
    engine.rewind()
    engine.decode_calls = 0
    return list(generate(engine, tokenizer, prompt, 999, decoding)), engine.decode_calls


@pytest.mark.parametrize("length", [3, 50], ids=["from the short context", "a prompt that outgrows it"])
def test_both_runners_write_the_plain_text_to_the_end_of_the_context_in_fewer_calls(program, run, length):
    prompt = tiny.random_tokens(length, seed=length).tolist()
    plain, steps = written(program, prompt, Decoding(speculate=False))
    drafted, calls = written(program, prompt, Decoding())
    assert drafted == plain and steps == CONTEXT - length and calls < steps

    arguments = program[1].path, "--ids", prompt, "--stop", "", "--max_new_tokens", 999
    native = tiny.runner_result(run(*arguments))
    assert (native["tokens"], native["end"]) == (plain, "context")
    assert native["decode_calls"] == pytest.approx(calls, abs=2)  # tied logits may be ranked either way
    undrafted = tiny.runner_result(run(*arguments, "--no_speculate"))
    assert (undrafted["tokens"], undrafted["decode_calls"]) == (plain, steps)


def test_drafts_stop_at_a_stop_token_and_at_the_limit(program, run):
    plain, _ = written(program, [5, 6, 7], Decoding())
    arguments = program[1].path, "--ids", [5, 6, 7], "--stop"
    assert tiny.runner_result(run(*arguments, "", "--max_new_tokens", 41))["tokens"] == plain[:41]
    assert tiny.runner_result(run(*arguments, [plain[30]]))["tokens"] == plain[: plain.index(plain[30]) + 1]


def test_sampled_text_is_the_same_with_drafts(program):
    sampling = Sampling(0.3, top_k=3, seed=1)
    plain, steps = written(program, [5, 6, 7], Decoding(sampling, speculate=False))
    drafted, calls = written(program, [5, 6, 7], Decoding(sampling))
    assert drafted == plain and calls < steps


def test_on_a_cpu_both_runners_write_the_plain_text_in_as_few_calls_while_a_ring_wraps(tmp_path, run):
    source = tiny.write_checkpoint(tmp_path, "mistral", sliding_window=12)
    model = tiny.quantized(source, 256, quantization_mode="8da8w", effort="none")
    XnnpackTarget().lower(model, tmp_path, True)
    program = replace(model.tokenizer, stop_ids=()), XnnpackEngine(tmp_path / "model.pte")
    plain, steps = written(program, [5, 6, 7] * 9, Decoding(speculate=False))
    drafted, calls = written(program, [5, 6, 7] * 9, Decoding())
    assert drafted == plain and calls < steps
    arguments = "--ids", [5, 6, 7] * 9, "--stop", "", "--max_new_tokens", 999
    native = tiny.runner_result(run(tmp_path / "model.pte", *arguments))
    assert (native["tokens"], native["decode_calls"]) == (plain, pytest.approx(calls, abs=2))


def test_the_runner_decodes_from_a_file_whose_methods_are_named_for_lookahead(tmp_path, run):
    model = tiny.quantized(tiny.write_echo(tmp_path), CONTEXT)
    program = build_program(model, CHUNK, further=FURTHER[:1]).renamed(lookahead_names(CONTEXT))
    compile_program(program, "SM8650", tmp_path / "a.pte")
    prompt = model.tokenizer.encode(tiny.ECHO_PROMPT)
    result = tiny.runner_result(run(tmp_path / "a.pte", "--ids", prompt, "--stop", "", "--max_new_tokens", 999))
    assert result["tokens"] == tiny.echo(prompt, CONTEXT + 1 - len(prompt))
