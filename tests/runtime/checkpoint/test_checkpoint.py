import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from runtime.checkpoint.hub import HubCheckpoint
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.model.config import parse_config
from runtime.model.families import FAMILIES
from runtime.model.layers import quantized_weights
from runtime.quantized.taps import encodings
from runtime.system.errors import Refusal


@pytest.fixture
def folder(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint, tmp_path / "model"))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": "n/a"}}, "rope_theta"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"num_hidden_layers": 1}, "has layers.1"),
        ({"intermediate_size": 96}, "has shape"),
        ({"vocab_size": 100}, "tokenizer has 260"),
        ({"max_position_embeddings": 32}, "at most 32"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"head_dim": 31}, "even"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0.0, "rope_theta": 1e4}}, "factor"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(Refusal, match=named):
        load_model(str(folder), 64)


@pytest.mark.parametrize(
    ("name", "named"),
    [("config.json", "not valid JSON"), ("model.safetensors", "cut short"), ("tokenizer.json", "tokenizer")],
)
def test_a_truncated_file_is_named(folder, name, named):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(Refusal, match=named):
        load_model(str(folder), 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_odd_value_in_a_config_is_refused_or_gives_finite_tables(checkpoint, family):
    base = json.loads(Path(checkpoint, "config.json").read_text()) | {"model_type": family}
    base |= {"num_local_experts": 0, "layer_types": ["full_attention"] * 2}
    ropes = [
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16, "attention_factor": 1.0},
    ]
    ropes = [rope | {"rope_theta": 1e4, "original_max_position_embeddings": 32} for rope in ropes]
    keys = [*base, "sliding_window", "rope_scaling", "partial_rotary_factor", "query_pre_attn_scalar"]
    keys += ["residual_multiplier", "logits_scaling", "no_rope_layers", "no_rope_layer_interval"]
    odd = [None, 0, -1, 1.5, True, "8", [], [0], {"a": 1}, float("inf"), 10**40]
    changes = [{key: value} for key in keys for value in odd]
    changes += [{"rope_parameters": rope | {key: value}} for rope in ropes for key in rope for value in odd]
    for change in changes:
        with contextlib.suppress(Refusal):
            config = parse_config(base | change)
            assert all(table.isfinite().all() for table in config.rope.tables(64)), change
            assert (
                all(getattr(block.branches[0].mixer, "n_kv_heads", 1) > 0 for block in config.blocks)
                and config.norm_eps > 0
                and 0 < config.attention_scale < 2
            ), change


def test_a_config_with_a_bom_is_read(folder):
    expected = HubCheckpoint(str(folder)).settings
    (folder / "config.json").write_text(json.dumps(expected), encoding="utf-8-sig")
    assert HubCheckpoint(str(folder)).settings == expected


def test_weights_that_are_not_finite_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(Refusal, match=r"norm\.weight holds NaN"):
        load_model(str(folder), 64)


def test_stop_tokens_and_bos_come_from_the_checkpoint(folder, tmp_path):
    edit_json(folder / "generation_config.json", eos_token_id=2)
    tokenizer = load_model(str(folder), 64).tokenizer
    assert set(tokenizer.stop_ids) == {1, 2, 3}
    assert tokenizer.prefix == [0]
    assert tokenizer.encode_chat([{"role": "user", "content": "hi"}]).count(0) == 1
    assert load_model(str(tiny.write_checkpoint(tmp_path / "bare", bos=False)), 64).tokenizer.prefix == []


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group_size": 32, "pin": ("*.v_proj=8",), "head_bits": 4, "embedding_bits": 4},
        {"quantization_mode": "int4", "group_size": 16, "asymmetric": True},
    ],
)
def test_saving_and_loading_is_bit_exact(checkpoint, tmp_path, options):
    model, tokens = tiny.quantized(checkpoint, **options), tiny.random_tokens(2, 64)
    save_model(model, tmp_path)
    loaded = load_model(str(tmp_path), 64)
    assert torch.equal(loaded.decoder(tokens), model.decoder(tokens))
    assert encodings(loaded.decoder) == encodings(model.decoder)
    assert loaded.tokenizer.stop_ids == model.tokenizer.stop_ids
    for saved, read in zip(*(quantized_weights(m.decoder).values() for m in (model, loaded)), strict=True):
        assert saved.grid == read.grid


def test_a_newer_format_is_refused(bundle, tmp_path):
    folder = Path(shutil.copytree(bundle[0] / "quantized", tmp_path / "copy"))
    edit_json(folder / "activation_ranges.json", format_version=4)
    with pytest.raises(Refusal, match="Upgrade"):
        load_model(str(folder), 64)
