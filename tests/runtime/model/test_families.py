"""Every family, against Transformers, and through the transforms, the quantizer and the emulator."""

import json
from itertools import pairwise

import pytest
import torch
import transformers

import tiny
from export import api
from runtime.engines.pytorch.eager import EagerEngine
from runtime.system.errors import Refusal

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e3, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1 + n / 20 for n in range(12)], "long_factor": [1 + n / 2 for n in range(12)]}
GEMMA_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
MINISTRAL = {"mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.1}
MROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
GRANITE = {"embedding_multiplier": 1.7, "attention_multiplier": 0.12, "residual_multiplier": 0.6, "logits_scaling": 1.3}
GRANITE_4 = GRANITE | {"family": "granitemoehybrid", "num_local_experts": 0, "shared_intermediate_size": 96}
GRANITE_4 |= {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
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
    "granite 4": GRANITE_4,
    "smollm3": {"family": "smollm3", "no_rope_layer_interval": 2},
    "gemma 4": tiny.GEMMA_4,
    **tiny.RECURRENT,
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


def test_step_by_step_they_are_too(folder):
    decoder = api.load(folder, 64).decoder
    state = decoder.new_state(64)
    steps = [decoder(TOKENS[:, start:end], start, state) for start, end in pairwise([0, 1, 2, 3, 30, 31, 33, 64])]
    torch.testing.assert_close(torch.cat(steps, 1), tiny.transformers_logits(folder, TOKENS), atol=1e-4, rtol=0)


def test_rows_with_prompts_of_unequal_length_are_written_as_each_is_alone(folder):
    def script(tokens, count):
        for token in list(tokens):
            chosen = yield token
        for _ in range(count):
            tokens.append(chosen)
            chosen = yield chosen

    decoder, rows = api.load(folder, 64).decoder, [TOKENS[0, :3].tolist(), TOKENS[1, :20].tolist()]
    EagerEngine(decoder).write([script(row, 6) for row in rows], [3, 20], 40, tiny.TOKENS)
    for row, length in zip(rows, (3, 20), strict=True):
        assert len(row) == length + 6 and tiny.margin(decoder, row[:length], row[length:]) > -tiny.FLOAT_MARGIN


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
    if not decoder.rewinds:
        pytest.skip("a recurrent state is never given filler")
    padded = decoder.logits(decoder.hidden(TOKENS, pads=torch.tensor([0, 20])))
    torch.testing.assert_close(padded[0], decoder(TOKENS[:1])[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(padded[1, 20:], decoder(TOKENS[1:, 20:])[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        GRANITE | {"family": "granite", "rms_norm_eps": 0.01, "attention_bias": True, "tie_word_embeddings": True},
        GRANITE_4 | {"position_embedding_type": None},
        {"family": "smollm3", "no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 12},
        {"family": "qwen3", "rope_parameters": YARN},
        {"rope_parameters": YARN | {"truncate": False, "beta_fast": 2, "attention_factor": 1.2}},
        {"family": "ministral3", "rope_parameters": YARN | MINISTRAL},
        {"family": "lfm2", "full_attn_idxs": [0], "conv_L_cache": 4, "block_ffn_dim_multiplier": 1.5},
        {"family": "qwen3_5_text", **tiny.DELTA_NET, "linear_num_key_heads": 2, "rope_parameters": MROPE},
    ],
)
def test_other_forms_of_a_family_give_the_logits_of_transformers(tmp_path, settings):
    expected = tiny.transformers_logits(tiny.write_checkpoint(tmp_path, **settings), TOKENS)
    torch.testing.assert_close(api.load(tmp_path, 64).decoder(TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"layer_types": ["attention", "mamba"]}, "layer_types"), ({"num_local_experts": 4}, "num_local_experts")],
)
def test_a_granite_that_is_not_dense_attention_is_refused(tmp_path, change, named):
    config = tiny.write_checkpoint(tmp_path, **GRANITE_4) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(Refusal, match=named):
        api.load(tmp_path, 64)


def test_ministral_3_is_refused_beyond_the_context_at_which_it_scales_its_queries(tmp_path):
    tiny.write_checkpoint(tmp_path, "ministral3", rope_parameters=YARN | MINISTRAL)
    with pytest.raises(Refusal, match="at most 64 positions"):
        api.load(tmp_path, 65)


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
