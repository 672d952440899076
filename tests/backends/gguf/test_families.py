"""Each family, written as GGUF and run by llama.cpp."""

import pytest
import torch

import tiny
from backends.gguf.architectures import ARCHITECTURES
from backends.gguf.engine import LlamaCppEngine
from backends.gguf.writer import write_gguf
from eval.metrics import divergence
from export import api, llama
from runtime.model.families import FAMILIES

CONTEXT = 48
SQUARE = {"head_dim": 16}
FIRST = {"original_max_position_embeddings": 16}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
MULTIPLIERS |= {"logits_scaling": 2.0}
DELTA_NET = tiny.DELTA_NET | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_value_head_dim": 32}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


def two_ropes(kind, **settings):
    full, sliding = rope(kind, **settings)["rope_parameters"], {"rope_type": "default", "rope_theta": 30.0}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "vocab_size": tiny.TOKENS + 28},
    "llama 3": {"tie_word_embeddings": True}
    | rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **FIRST),
    "mistral": {"family": "mistral", "sliding_window": CONTEXT},
    "ministral3": {"family": "ministral3"}
    | rope("yarn", factor=4.0, original_max_position_embeddings=64, llama_4_scaling_beta=0.1),
    "qwen2": {"family": "qwen2", **SQUARE},
    "qwen3": {"family": "qwen3"} | rope("yarn", factor=4.0, original_max_position_embeddings=64),
    "phi3": {"family": "phi3", **SQUARE, **FIRST}
    | rope("longrope", short_factor=[1.0] * 4, long_factor=[1.0, 2.0, 3.0, 4.0], partial_rotary_factor=0.5, **FIRST),
    "gemma3": {"family": "gemma3_text", "query_pre_attn_scalar": 100, **tiny.WINDOWED}
    | two_ropes("linear", factor=8.0),
    "gemma4": tiny.GEMMA_4 | two_ropes("proportional", partial_rotary_factor=0.25),
    "granite": {"family": "granite", **SQUARE, **MULTIPLIERS},
    "granite 4 without RoPE": {"family": "granitemoehybrid", **SQUARE, **MULTIPLIERS}
    | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 128},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 4},
    "lfm2": tiny.RECURRENT["lfm2"] | SQUARE | {"conv_bias": False},
    "qwen3.5": {"family": "qwen3_5_text", **DELTA_NET},
}


def read_in_pieces(path, tokens):
    with LlamaCppEngine(path) as engine:
        return torch.cat([engine.feed(tokens[:40]), *(engine.feed([token]) for token in tokens[40:])])


def test_every_family_is_covered_and_tried():
    assert ARCHITECTURES.keys() == FAMILIES.keys() == {each.get("family", "llama") for each in MODELS.values()}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_logits_of_transformers_and_then_of_the_quantized_model(name, tmp_path, llama_cpp):
    folder, path = tiny.write_checkpoint(tmp_path / "float", **MODELS[name]), tmp_path / "model.gguf"
    tokens = tiny.random_tokens(1, CONTEXT)
    write_gguf(api.load(folder, CONTEXT), path)
    expected = tiny.transformers_logits(folder, tokens)[0, :, : tiny.TOKENS]
    assert divergence(expected, read_in_pieces(path, tokens[0].tolist())).mean() < 1e-4

    model = tiny.quantized(folder, CONTEXT, quantization_mode="q4_0", calibration_samples=2)
    write_gguf(model, path)
    eager = model.decoder(tokens)[0, :, : tiny.TOKENS]
    from_eager = divergence(eager, read_in_pieces(path, tokens[0].tolist())).mean()
    assert from_eager < min(0.005, divergence(expected, eager).mean() / 10)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"family": "mistral", "sliding_window": 12}, "Lower --max_seq_len to 12"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "it has gelu_pytorch_tanh"),
        ({"family": "qwen2"}, "not as wide"),
        ({"family": "qwen3", "attention_bias": True}, "q_proj has a bias"),
        ({"family": "qwen3"} | rope("yarn", factor=4.0, beta_fast=8, **FIRST), "no rope_type 'yarn'"),
        ({"family": "smollm3", "no_rope_layers": [0, 1]}, "no_rope_layers"),
        ({"family": "gemma3_text", "layer_types": ["full_attention", "sliding_attention"]}, "not evenly spaced"),
        (tiny.RECURRENT["qwen3.5"], "linear_value_head_dim differ"),
        ({"intermediate_size": 80}, "groups of 32 do not divide"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_before_any_work(settings, words, tmp_path, command):
    folder = tiny.write_checkpoint(tmp_path / "float", **settings)
    status, _, errors = command(llama, "--model", folder, "-o", tmp_path / "out", "-qmode", "q4_0")
    assert status == 2 and words in errors and "Calibration" not in errors
