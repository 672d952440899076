import shutil

import pytest
import torch
import transformers

import tiny
from runtime import generate as cli
from runtime.checkpoint.load import load_model
from runtime.engine import EagerEngine
from runtime.generation import generate, stream
from runtime.sampling import draw


def test_greedy_text_is_that_of_transformers(tmp_path):
    model = load_model(str(tiny.write_checkpoint(tmp_path)), 64)
    prompt = [0, *model.tokenizer.encode("Once")]
    ours = list(generate(EagerEngine(model.decoder), model.tokenizer, prompt, 30))
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)[0, len(prompt) :].tolist()
    assert ours == [token for token in theirs if token not in (1, 3)]
    assert len(ours) > 5


def test_a_padding_row_is_never_generated(checkpoint):
    model = load_model(checkpoint, 64)
    model.decoder.lm_head.weight[tiny.TOKENS :] *= 10
    assert model.decoder(torch.tensor([[0, 9]]))[0, -1].argmax() >= tiny.TOKENS
    assert max(generate(EagerEngine(model.decoder), model.tokenizer, [0, 9], 20)) < tiny.TOKENS


def test_streaming_never_splits_a_character(checkpoint):
    tokenizer = load_model(checkpoint, 64).tokenizer
    assert list(stream(tokenizer, tokenizer.encode("a"), tokenizer.encode("é€!"))) == ["é", "€", "!"]


def test_draws_follow_the_distribution():
    probabilities = torch.tensor([0.5, 0.0, 0.2, 0.3, 0.0])
    drawn = draw(probabilities.expand(20_000, -1), torch.Generator().manual_seed(0))
    assert torch.bincount(drawn, minlength=5) / len(drawn) == pytest.approx(probabilities, abs=0.015)
    assert not torch.isin(drawn, torch.tensor([1, 4])).any()


def test_a_bundle_says_on_the_emulator_what_its_checkpoint_says(bundle, command):
    arguments = "--chat", "--prompt", "Hello", "--max-new-tokens", 6
    status, compiled, note = command(cli, bundle[0], *arguments)
    assert (status, compiled) == command(cli, bundle[0] / "quantized", *arguments)[:2]
    assert compiled.strip() and "on the emulator" in note


def test_a_prompt_past_the_context_is_refused(checkpoint, command):
    status, _, error = command(cli, checkpoint, "--prompt", "x" * 40, "--max_seq_len", 16)
    assert status == 2 and "41 tokens" in error


def test_a_damaged_program_is_not_run(bundle, command, tmp_path):
    copy = shutil.copytree(bundle[0], tmp_path / "copy")
    (copy / "emulator.pte").write_bytes((copy / "emulator.pte").read_bytes()[:-9])
    status, _, error = command(cli, copy, "--prompt", "Hello")
    assert status == 2 and "not the file that was exported" in error
