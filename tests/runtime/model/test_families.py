"""Every family, against Transformers, and through the transforms, the quantizer and the emulator."""

import json

import pytest
import torch
import transformers

import tiny
from export import api

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 20 for n in range(12)], "long_factor": [1 + n / 2 for n in range(12)]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
FAMILIES = {
    "llama 2": {"num_key_value_heads": 4},
    "llama 3.2": {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}},
    "mistral": {"family": "mistral", "sliding_window": 12},
    "qwen2": {"family": "qwen2", "use_sliding_window": True, "sliding_window": 200, "max_window_layers": 1},
    "qwen3": {"family": "qwen3"},
    "phi-4-mini": {
        "family": "phi3",
        "hidden_size": 128,
        "original_max_position_embeddings": 32,
        "rope_parameters": LONGROPE,
    },
    "gemma 3": {
        "family": "gemma3_text",
        "sliding_window": 12,
        "layer_types": ["sliding_attention", "full_attention"],
        "query_pre_attn_scalar": 24,
        "rope_parameters": GEMMA_ROPE,
    },
}
TOKENS = tiny.random_tokens(2, 64)


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("family"), **FAMILIES[request.param])


def test_float_logits_are_those_of_transformers_before_and_after_the_transforms(folder):
    decoder, expected = api.load(folder, 64).decoder, tiny.transformers_logits(folder, TOKENS)
    torch.testing.assert_close(decoder(TOKENS), expected, atol=1e-4, rtol=0)
    decoder, done = tiny.transformed(decoder)
    torch.testing.assert_close(decoder(TOKENS), expected, atol=3e-4, rtol=0)
    assert ("rotated the residual stream" not in done) == decoder.config.family.out_norms


def test_the_program_matches_eager_and_transformers_reads_the_checkpoint(folder, tmp_path):
    recipe = api.Recipe(calibration_samples=16, pin=("layers.1.*.v_proj=8",), limit=2, max_kl=0.5)
    model = api.quantize(api.load(folder, 64), recipe)
    manifest = api.lower(model, tmp_path, recipe)
    assert max(manifest["verification"]["kl"].values()) < 0.003
    loaded = api.load(tmp_path / "quantized")
    assert api.evaluate(loaded, limit=2).perplexity == manifest["check"]["text"]["perplexity"]
    assert tiny.kl_from(tmp_path / "quantized", loaded) < 0.005


def test_filler_before_a_row_does_not_change_its_logits(folder):
    decoder = api.load(folder, 64).decoder
    padded = decoder.logits(decoder.hidden(TOKENS, pads=torch.tensor([0, 20])))
    torch.testing.assert_close(padded[0], decoder(TOKENS[:1])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(padded[1, 20:], decoder(TOKENS[1:, 20:])[0], atol=1e-4, rtol=0)


def test_phi_3_uses_its_short_factors_within_its_first_context(tmp_path):
    tiny.write_checkpoint(tmp_path, **FAMILIES["phi-4-mini"])
    expected = tiny.transformers_logits(tmp_path, TOKENS[:, :32])
    torch.testing.assert_close(api.load(tmp_path, 32).decoder(TOKENS[:, :32]), expected, atol=1e-4, rtol=0)


def test_the_older_spelling_of_rope_scaling_is_read(tmp_path):
    tiny.write_checkpoint(tmp_path, **FAMILIES["llama 3.2"])
    expected, config = tiny.transformers_logits(tmp_path, TOKENS), json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(api.load(tmp_path, 64).decoder(TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}),
        ("llama", {"sliding_window": 8}),
        ("qwen2", {"partial_rotary_factor": 0.5}),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, family, setting):
    transformers.AutoConfig.for_model(family, num_hidden_layers=2).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | setting))
    with pytest.raises(api.Refusal, match=next(iter(setting))):
        api.load(tmp_path)
