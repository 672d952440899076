"""Packed kernels, compiled steps and split models against the dequantized float32 model; on a GPU, if there is one."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from eval import llama as eval_cli
from eval.answers import answering
from eval.metrics import divergence
from export.solvers import rtn
from runtime import generate as generate_cli
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.engines.engine import Engine
from runtime.engines.execution import Execution
from runtime.engines.pytorch.eager import EagerEngine
from runtime.engines.pytorch.host import host_engine
from runtime.engines.pytorch.packed import Packed, kernel_for
from runtime.model.layers import densify, weighted
from runtime.model.model import fork
from runtime.quantized.weights import Grid
from runtime.system.ranks import choose_device

ROOT, DEVICE = Path(__file__).parents[3], choose_device()
GRIDS = [
    Grid(4),
    Grid(4, 32),
    Grid(4, 64, symmetric=False),
    Grid(4, symmetric=False),
    Grid(4, 32, lpbq=True),
    Grid(4, 16),
    Grid(2, 32, symmetric=False),
    Grid(8),
    Grid(8, 32, symmetric=False),
    Grid(8, floating=True),
]
MOST_KL = 0.002  # rounding to 4 bits costs these models a hundred times that


def on_grid(source, grid):
    decoder = load_model(str(source), 64).decoder
    for name, layer in weighted(decoder).items():
        layer.quantize(rtn.solve(layer.matrix(), grid if name.startswith("layers.") else Grid(8)))
    return decoder


def read_in_steps(engine, tokens):
    """Logits from a prompt, a wide call, and decode steps."""
    engine.rewind()
    pieces = [engine.read(tokens[:1])[None], engine.feed(tokens[1:30]), *(engine.feed([t]) for t in tokens[30:])]
    return torch.cat(pieces).cpu()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
@given(
    outputs=st.sampled_from([16, 40, 80, 192]),
    inputs=st.sampled_from([64, 192, 512]),
    tokens=st.sampled_from([1, 5, 200]),
    scattered=st.booleans(),
)
def test_a_packed_layer_gives_the_dequantized_product(grid, outputs, inputs, tokens, scattered):
    torch.manual_seed(0)
    weight = rtn.solve(torch.randn(outputs, inputs) * torch.rand(outputs, 1) * torch.rand(inputs), grid)
    if scattered:  # and with scales of either sign, as other tools write them
        weight = replace(weight, order=torch.randperm(inputs), scales=weight.scales * torch.randn_like(weight.scales))
    x, bias = torch.randn(1, tokens, inputs), torch.randn(outputs)
    ours = kernel_for(weight, DEVICE)(weight.to(DEVICE), bias)(x.to(DEVICE)).cpu() - bias
    expected = x @ weight.dequantize().T
    assert (ours - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_packed_kernels_add_little_kl(checkpoint, grid):
    decoder, tokens = on_grid(checkpoint, grid), tiny.random_tokens(48)
    expected, engine = decoder(tokens[None])[0], host_engine(decoder, Execution(kernels="packed"))
    assert sum(isinstance(layer, Packed) for layer in decoder.modules()) == 15
    assert divergence(expected, read_in_steps(engine, tokens.tolist())).mean() < MOST_KL


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("inputs", [96, 192, 256])
def test_a_gpu_holds_only_the_nibbles_and_can_read_them_back(inputs):
    weight = rtn.solve(torch.randn(48, inputs), Grid(4)).to(DEVICE)
    layer = kernel_for(weight, DEVICE)(weight, None)
    assert layer.codes is None and torch.equal(layer.unpack(slice(16, 64)), weight.codes[16:])


def test_by_default_a_layer_that_no_kernel_fits_is_held_as_floats(checkpoint):
    decoder = host_engine(on_grid(checkpoint, Grid(4, 16)), Execution()).decoder
    assert not any(isinstance(layer, Packed) for layer in decoder.layers.modules())
    assert all(layer.quantized is None for layer in weighted(decoder.layers).values())


def test_a_model_that_rounds_its_activations_stays_exact(bundle, command):
    folder, tokens = bundle[0] / "quantized", tiny.random_tokens(20).tolist()
    decoder = load_model(str(folder)).decoder
    expected = EagerEngine(fork(decoder)).feed(tokens)
    assert torch.equal(host_engine(decoder, Execution("cpu")).feed(tokens), expected)
    for source, flags in ((folder, ["--kernels", "packed"]), (folder, ["--compile"]), (bundle[0], ["--compile"])):
        status, _, error = command(generate_cli, source, "--prompt", "a", *flags)
        assert status == 2 and flags[0] in error


def test_a_model_that_rounds_each_token_stays_exact(checkpoint, command, tmp_path):
    model, tokens = tiny.quantized(checkpoint, quantization_mode="8da8w-rtn"), tiny.random_tokens(20).tolist()
    save_model(model, tmp_path)
    expected = EagerEngine(fork(model.decoder)).feed(tokens)
    assert torch.equal(host_engine(model.decoder, Execution("cpu")).feed(tokens), expected)
    status, _, error = command(generate_cli, tmp_path, "--prompt", "a", "--kernels", "packed")
    assert status == 2 and "rounds its activations" in error


def test_compiled_steps_give_the_eager_logits(tmp_path):
    """Gemma has both kinds of mask. The second text reuses the cache and the graph."""
    layers = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    decoder = on_grid(tiny.write_checkpoint(tmp_path, "gemma3_text", **layers), Grid(4, 32, symmetric=False))
    densify(decoder.lm_head)  # as other tools leave it
    texts = tiny.random_tokens(2, 40)
    expected = decoder(texts)
    with host_engine(decoder, Execution(compile=True)) as engine:
        for text, wanted in zip(texts.tolist(), expected, strict=True):
            engine.rewind()
            logits = [engine.read(text[:20]), *(engine.feed([token])[0] for token in text[20:])]
            assert divergence(wanted[19:], torch.stack(logits).cpu()).mean() < MOST_KL
        assert divergence(expected, engine.logits(texts).cpu()).mean() < MOST_KL


@pytest.fixture
def imported(tmp_path):
    """A GPTQ checkpoint with zero points, which auto-round wrote."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "auto-round-zero-points", tmp_path / "imported")
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def test_an_import_generates_on_the_fastest_kernels_and_is_scored_exactly_unless_asked(imported, command):
    status, _, log = command(generate_cli, imported, "--prompt", "Hello", "--max_new_tokens", 4, "--num_beams", 2)
    assert status == 0 and {"cpu": "packed weights", "cuda": "bfloat16 weights"}[DEVICE.type] in log
    arguments = imported, "--reference", imported, "--max_seq_len", 32, "--limit", 2, "--json"
    exact, packed = (json.loads(command(eval_cli, *arguments, *flags)[1]) for flags in ([], ["--kernels", "packed"]))
    assert exact["kl"] == 0 < packed["kl"] < MOST_KL


def test_a_batch_is_written_on_packed_kernels_as_one_sequence_is(tmp_path):
    decoder = on_grid(tiny.write_echo(tmp_path), Grid(4))
    prompts = [tiny.random_tokens(length, seed=length).tolist() for length in (19, 16)]
    expected = [tiny.echo(prompt, 20) for prompt in prompts]
    assert all(tiny.margin(decoder, *pair) > tiny.CLEAR_MARGIN for pair in zip(prompts, expected, strict=True))
    engine = host_engine(decoder, Execution(kernels="packed"))
    for write in (Engine.write, EagerEngine.write):
        answers = [[], []]
        scripts = [answering(*pair, lambda ids: len(ids) == 20) for pair in zip(prompts, answers, strict=True)]
        write(engine, scripts, [19, 16], 48, tiny.TOKENS)
        assert answers == expected


@pytest.mark.parametrize("device", ["cuda:99", "tpu"])
def test_a_device_that_is_not_there_is_refused(checkpoint, command, device):
    status, _, error = command(generate_cli, checkpoint, "--prompt", "a", "--device", device)
    assert status == 2 and device in error and len(error.splitlines()) == 1


def test_two_ranks_give_the_single_process_result(tmp_path, imported, command):
    """Three key-value heads and 260 rows do not divide evenly. `two_ranks.py` compares logits, then runs commands."""
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96, "intermediate_size": 384}
    source = tiny.write_checkpoint(tmp_path / "float", attention_bias=True, mlp_bias=True, **heads)
    chat = [source, "--chat", "--prompt", "Hello", "--top_k", 40, "--max_new_tokens", 20, "--device", "cpu"]
    chat += ["--seed", 1]  # one whose answer does not stop at once
    scoring = [imported, "--max_seq_len", 32, "--limit", 2, "--json", "--device", "cpu"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", Path(__file__).with_name("two_ranks.py")]
    settings = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = json.dumps([chat, scoring], default=str)
    done = subprocess.run([*launch, commands], env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    text, _, figures = done.stdout.rstrip().rpartition("\n")
    assert text + "\n" == command(generate_cli, *chat)[1] and len(text) > 5
    assert json.loads(figures) == pytest.approx(json.loads(command(eval_cli, *scoring)[1]), rel=1e-5)
    assert done.stderr.count("split over 2 ranks") == 1
