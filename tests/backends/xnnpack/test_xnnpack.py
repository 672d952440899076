"""Files for the CPU, run by ExecuTorch's own runtime."""

import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary

import tiny
from backends.qnn.host.process import QnnProcess
from backends.xnnpack.engine import StockEngine, XnnpackEngine
from backends.xnnpack.target import XnnpackTarget
from eval.metrics import divergence
from export import llama
from runtime import bundle
from runtime.checkpoint.load import load_model
from runtime.decoding.loop import generate
from runtime.engines.pte.contents import read_contents
from runtime.engines.pytorch.eager import EagerEngine
from runtime.engines.runnable import Runnable

MODELS = {
    "biases and padding": ({"attention_bias": True, "mlp_bias": True, "vocab_size": 320}, {}),
    "8-bit": ({"num_key_value_heads": 1}, {"quantization_mode": "8da8w", "embedding_group": 16}),
    "4-bit throughout": ({"family": "qwen3"}, {"head_bits": 4, "embedding_bits": 4, "embedding_group": 32}),
    "per-channel": ({"family": "phi3", "partial_rotary_factor": 0.5}, {"group_size": 0, "embedding_bits": 4}),
    "a window": ({"family": "gemma3_text", **tiny.WINDOWED}, {"pin": ("*.down_proj=4g64", "*.v_proj=8")}),
    "shared caches and per-layer inputs": (tiny.GEMMA_4, {}),
    "a layer without RoPE": ({"family": "smollm3", "no_rope_layer_interval": 2}, {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_file_computes_what_eager_does(tmp_path, name):
    shape, options = MODELS[name]
    model = tiny.quantized(tiny.write_checkpoint(tmp_path, **shape), 96, **{"quantization_mode": "8da4w"} | options)
    XnnpackTarget().lower(model, tmp_path, True)
    engine, tokens = XnnpackEngine(tmp_path / "model.pte"), tiny.random_tokens(96)
    logits = torch.cat([engine.feed(piece.tolist()) for piece in tokens.split([70, 1, 1, 5, 19])])
    expected = EagerEngine(model.decoder).feed(tokens.tolist())
    assert divergence(expected[:, : tiny.TOKENS], logits[:, : tiny.TOKENS]).mean() < 0.001
    assert (logits[:, tiny.TOKENS :] == -torch.inf).all()
    engine.rewind()
    assert divergence(expected[-1, : tiny.TOKENS], engine.read(tokens.tolist())[: tiny.TOKENS]) < 0.01

    engine.rewind(40)
    one_by_one = torch.cat([engine.feed([token]) for token in tokens[40:61].tolist()])
    engine.rewind(40)
    assert torch.equal(
        torch.cat([engine.feed(draft.tolist()) for draft in tokens[40:61].split([16, 3, 2])]), one_by_one
    )


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Its ring has 256 slots."""
    shape = {"sliding_window": 100, "num_hidden_layers": 1, "max_position_embeddings": 2**15}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("windowed"), "mistral", **shape)


def test_a_window_holds_in_calls_of_any_length(windowed, tmp_path):
    model = tiny.quantized(windowed, 512, quantization_mode="8da8w", effort="none")
    XnnpackTarget().lower(model, tmp_path, True)
    engine, tokens = StockEngine(tmp_path / "model.pte"), tiny.random_tokens(512)
    expected = tiny.transformers_logits(windowed, tokens[None])[0]
    for lengths in ([512], [99, 1, 1, 16, 17, 64, 65, 128, 121], [90, 20, 402], [95, 10, 1]):
        engine.rewind()
        for piece in tokens[: sum(lengths)].split(lengths):
            logits = engine.feed(piece.tolist())
            assert divergence(expected[engine.position - 1], logits[-1]) < 0.005


def test_going_back_further_than_a_ring_holds_reads_the_text_again(windowed, tmp_path):
    XnnpackTarget().lower(tiny.quantized(windowed, 512, quantization_mode="8da8w", effort="none"), tmp_path, True)
    engine, tokens = XnnpackEngine(tmp_path / "model.pte"), tiny.random_tokens(512).tolist()
    expected = engine.feed(tokens)
    for position in (384, 300, 150, 30):  # the steps are short, and add up
        engine.rewind(position)
        assert divergence(expected[position : position + 4], engine.feed(tokens[position : position + 4])).max() < 1e-3


def test_a_windowed_layer_keeps_only_a_ring_of_16_bit_entries_and_weights_are_named(windowed, tmp_path):
    XnnpackTarget().lower(tiny.quantized(windowed, 2**15, quantization_mode="8da4w", effort="none"), tmp_path, True)
    assert [(cache.shape[1], cache.dtype) for cache in StockEngine(tmp_path / "model.pte").caches(0)] == [
        (256, torch.float16)
    ] * 4
    program = read_contents(tmp_path / "model.pte").program
    assert sum(program.segments[entry.segment_index].size for entry in program.named_data) > 64 * 128 * 3 / 2


def test_planned_memory_is_linear_in_the_context(windowed, tmp_path):
    def planned(context):
        XnnpackTarget().lower(
            tiny.quantized(windowed, context, quantization_mode="8da4w", effort="none"), tmp_path, True
        )
        plans = deserialize_pte_binary((tmp_path / "model.pte").read_bytes()).program.execution_plan
        return max(sum(plan.non_const_buffer_sizes) for plan in plans)

    assert planned(2**15) <= 8 * planned(2**12)


def test_a_command_of_executorch_gives_a_bundle_that_the_stock_runner_runs(tmp_path, command, monkeypatch, request):
    source, out = tiny.write_checkpoint(tmp_path / "float", printable=True), tmp_path / "out"
    flags = "-kv --use_sdpa_with_kv_cache -X --xnnpack-extended-ops -G 32 -E 4,32 -d fp32 --max_seq_length 16"
    flags += " --max_context_length 64 --effort quick --calibration_samples 16 --limit 2 --max-kl 1"
    status, table, _ = command(llama, "--model", source, "-o", out, *flags.split())
    assert status == 0 and "model.pte on this CPU" in table and "TextLLMRunner" in table
    manifest, stored = bundle.read_manifest(out), load_model(str(out / "quantized"), 64)
    assert XnnpackTarget().lower(stored, tmp_path, True).ops_sha256 == manifest.target.ops_sha256
    assert stored.decoder.lm_head.dynamic

    plan = deserialize_pte_binary((out / "model.pte").read_bytes()).program.execution_plan[0]
    assert (plan.name, len(plan.delegates)) == ("forward", 3)
    monkeypatch.setenv("PYTHONPATH", str(request.path.parents[1]))
    prompt, model = "A prompt of more than sixteen tokens", Runnable(str(out))
    with QnnProcess() as child, model.start() as engine:
        theirs = child.call("stock_runner:generate", out / "model.pte", out / "tokenizer.json", prompt, 20)
        ours = list(generate(engine, model.tokenizer, model.tokenizer.encode(prompt), 20))
    assert len(ours) == 20 and theirs == model.tokenizer.decode(ours)


@pytest.mark.parametrize(
    ("rounding", "is_noise"), [(lambda x: x + torch.randn_like(x) / 2, True), (lambda x: x / 2, False)]
)
def test_a_failed_verification_tells_noise_from_a_fault(checkpoint, command, tmp_path, monkeypatch, rounding, is_noise):
    monkeypatch.setattr("runtime.model.layers.per_token", rounding)
    flags = ["-X", "--effort", "none", "--max_seq_len", "64", "--limit", "1", "--max-kl", "99"]
    status, _, errors = command(llama, "--model", checkpoint, "-o", tmp_path / "out", *flags)
    assert status == 1 and "does not match the eager model" in errors
    assert ("differs from itself" in errors) == is_noise


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-X -qmode 16a4w", "use 8da4w"),
        ("--qnn -qmode 8da4w", "use 16a4w"),
        ("-X -G 16", "multiples of 32"),
        ("-X --shards 2", "for QNN"),
        ("-E 4,32", "one scale each"),
    ],
)
def test_what_a_backend_cannot_do_is_refused(checkpoint, command, tmp_path, flags, cause):
    status, _, errors = command(llama, "--model", checkpoint, "-o", tmp_path / "out", *flags.split())
    assert status == 2 and cause in errors
