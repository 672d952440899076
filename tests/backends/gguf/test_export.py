"""GGUF bundles, through the commands."""

import json

import pytest
import torch
from gguf import GGUFReader

import tiny
from backends.gguf import tensors
from backends.gguf.engine import LlamaCppEngine
from eval import llama as evaluate
from export import api, llama
from runtime import generate, inspect
from runtime.engines.runnable import Runnable

QUICK = "--effort quick --calibration_samples 4"


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Wide enough for Q6_K."""
    folder = tmp_path_factory.mktemp("tied")
    return tiny.write_checkpoint(folder, hidden_size=256, num_hidden_layers=1, tie_word_embeddings=True)


@pytest.fixture
def export(tmp_path, command):
    def run(source, flags, out="out"):
        common = "--max_seq_len 80 --limit 1 --max-kl 9"
        return command(llama, "--model", source, "-o", tmp_path / out, *f"{common} {flags}".split())

    return run


def types(folder):
    return {tensor.name: tensor.tensor_type.name for tensor in GGUFReader(folder / "model.gguf").tensors}


def verdict(folder):
    return json.loads((folder / "manifest.json").read_text())["verdict"]


def test_a_tied_model_is_stored_once_verified_and_run(tied, export, command, tmp_path, llama_cpp):
    out = tmp_path / "out"
    status, table, _ = export(tied, f"-qmode q4_0 {QUICK}")
    assert status == 0 and "model.gguf on this CPU" in table and verdict(out)["status"] == "verified"
    stored = types(out)
    assert stored["token_embd.weight"] == "Q6_K" and stored["blk.0.ffn_up.weight"] == "Q4_0"
    assert "output.weight" not in stored
    status, table, _ = command(inspect, out)
    assert status == 0 and "the head is the embedding" in table and "up to 79" in table and "Its tokenizer" in table
    assert command(generate, out, "--prompt", "Hi", "--max_new_tokens", 3)[0] == 0
    assert command(evaluate, out, "--reference", tied, "--limit", 1)[0] == 0

    assert export(out / "quantized", "", "again")[0] == 0
    assert (tmp_path / "again" / "model.gguf").read_bytes() == (out / "model.gguf").read_bytes()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-qmode q8_0-rtn --effort none", ("Q8_0", None, "Q8_0")),
        ("-qmode q4_0-gptq --effort none --calibration_samples 4 --embedding_bits 4", ("Q4_0", None, "Q4_0")),
        (f"-qmode q4_0-autoround {QUICK} --iterations 2 --head_bits 8 --pin v_proj=8", ("Q8_0", None, "Q8_0")),
        ("-qmode q4_0 --effort none --embedding_bits 4 --head_bits 8", ("Q4_0", "Q8_0", "Q4_0")),
        ("-qmode q4_0 --effort max --calibration_samples 4", ("Q6_K", None, "Q4_0")),
    ],
)
def test_solvers_and_widths(flags, expected, tied, export, tmp_path, llama_cpp):
    assert export(tied, flags)[0] == 0 and verdict(tmp_path / "out")["status"] == "verified"
    names = "token_embd.weight", "output.weight", "blk.0.attn_v.weight"
    assert tuple(map(types(tmp_path / "out").get, names)) == expected


def test_a_size_target_counts_a_tied_table_once(tied, export, tmp_path):
    assert export(tied, f"-qmode q4_0 {QUICK} --target-size 0.2 --no-verify")[0] == 0
    assert (tmp_path / "out" / "model.gguf").stat().st_size <= 200_000 and "Q8_0" in types(tmp_path / "out").values()


def test_greedy_text_and_going_back(tmp_path, llama_cpp):
    source = Runnable(str(tiny.write_echo_bundle(tmp_path, quantization_mode="q4_0", calibration_samples=4)))
    text = source.tokenizer.encode(tiny.ECHO_PROMPT)
    with source.start() as engine:
        assert isinstance(engine, LlamaCppEngine)
        engine.read(text[:20] + text[::-1])
        answer = []
        for _ in range(20):
            answer.append(int(engine.read(engine.reuse(text + answer)).argmax()))
    assert answer == tiny.echo(text, 20)


def test_trained_codes_are_kept(export, tmp_path, llama_cpp):
    with tiny.editing(tiny.write_checkpoint(tmp_path / "float")) as model:
        for matrix in (each for each in model.model.layers.parameters() if each.ndim == 2):
            matrix.copy_(torch.randint(-7, 8, matrix.shape) / 32)
    assert export(tmp_path / "float", "-qmode q4_0")[0] == 0 and verdict(tmp_path / "out")["status"] == "verified"
    before, after = (api.load(tmp_path / name).decoder.layers[0].mlp.up_proj for name in ("float", "out"))
    assert torch.equal(before.matrix(), after.matrix())


def test_a_wrong_file_fails_and_is_not_kept(checkpoint, export, tmp_path, monkeypatch, llama_cpp):
    monkeypatch.setattr(tensors, "pair_up", lambda *_: None)
    status, _, errors = export(checkpoint, "-qmode q8_0 --effort none")
    assert status == 1 and "does not match the eager model" in errors and not list(tmp_path.rglob("*.gguf"))


def test_without_llama_cpp_it_is_unverified(checkpoint, export, command, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    out = tmp_path / "out"
    assert export(checkpoint, "-qmode q8_0 --effort none")[0] == 0 and types(out)
    assert verdict(out)["status"] == "unverified" and "conda install" in verdict(out)["reasons"][0]
    status, _, errors = command(generate, out, "--prompt", "Hi")
    assert status == 2 and "conda install" in errors


@pytest.mark.parametrize("flags", ["-G 64", "-G 0", "--pin v_proj=4g16", "--embedding_group 16", "--kv-bits 8"])
def test_options_that_it_has_nothing_for_are_refused(flags, checkpoint, export):
    assert export(checkpoint, f"-qmode q4_0 {flags}")[0] == 2
