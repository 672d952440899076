"""PEFT adapters, against the model that peft itself runs and merges."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import tiny
from export import api, llama
from runtime.system.errors import Refusal

TOKENS = tiny.random_tokens(2, 24)
ADAPTERS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "rsLoRA with patterns": {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 3}},
    "DoRA": {"use_dora": True},
    "DoRA on the embedding": {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "o_proj"]},
    "biases": {"bias": "all", "lora_bias": True},
    "whole modules": {"modules_to_save": ["lm_head", "input_layernorm"]},
    "single tokens": {"trainable_token_indices": [9, 4, 200]},
}


def train(base, folder, rows=None, **options):
    """Saves an adapter with random weights, and returns peft's model."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows)
    torch.manual_seed(1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **{"target_modules": "all-linear"} | options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("base"), attention_bias=True, mlp_bias=True)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_finds_its_base_and_gives_the_logits_of_pefts_merge(base, tmp_path, name):
    expected = train(base, tmp_path, **ADAPTERS[name]).merge_and_unload()(TOKENS).logits
    assert (expected - tiny.transformers_logits(base, TOKENS)).abs().max() > 0.1
    torch.testing.assert_close(api.load(tmp_path).decoder(TOKENS), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"trainable_token_indices": [9, 261]},
    ],
)
def test_added_tokens_and_a_tied_head_are_as_they_were_trained(tmp_path, options):
    base = tiny.write_checkpoint(tmp_path / "base", "phi3", tie_word_embeddings=True)
    trained, words = train(base, tmp_path / "adapter", tiny.TOKENS + 2, **options), tiny.byte_tokenizer()
    words.add_tokens(["<call>", "</call>"])
    words.save_pretrained(tmp_path / "adapter")
    model = api.load(tmp_path / "adapter")
    tokens = torch.tensor([model.tokenizer.encode("a<call>\tb</call>")])
    assert tokens.max() == tiny.TOKENS + 1
    torch.testing.assert_close(model.decoder(tokens), trained(tokens).logits, atol=2e-4, rtol=0)


def test_an_export_is_checked_against_the_merged_model_and_finds_it_again(base, tmp_path, command):
    train(base, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    flags = "-qmode", "int8", "--effort", "none", "--max_seq_len", 64, "--json"
    status, out, _ = command(llama, "--model", base, "--adapter", tmp_path / "adapter", "-o", tmp_path / "out", *flags)
    check = json.loads(out.splitlines()[-1])["check"]
    assert status == 0 and check["reference"] == "adapter" and check["text"]["kl"] < 0.005
    model = api.load(tmp_path / "out")
    assert tiny.kl_from(tmp_path / "merged", model) < 0.005 < tiny.kl_from(base, model)
    assert api.Adapted(base, tmp_path / "adapter") in model.origin_places


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"lora_alpha": "high"}, "lora_alpha"),
        ({"base_model_name_or_path": "/content/gone"}, "--adapter"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(base, tmp_path, change, cause):
    train(base, tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(Refusal, match=cause):
        api.load(tmp_path)


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_hidden_layers": 1}])
def test_another_models_adapter_is_refused(base, tmp_path, shape):
    train(base, tmp_path / "adapter")
    with pytest.raises(Refusal, match="base model"):
        api.load(api.Adapted(tiny.write_checkpoint(tmp_path / "other", **shape), tmp_path / "adapter"))


def test_an_adapter_beside_a_model_is_merged_only_when_that_is_asked_for(base, tmp_path):
    both = shutil.copytree(base, tmp_path / "both")
    expected = train(base, both)(TOKENS).logits
    with pytest.raises(Refusal, match="both a model and a LoRA adapter"):
        api.load(both)
    torch.testing.assert_close(api.load(api.Adapted(both, both)).decoder(TOKENS), expected, atol=2e-4, rtol=0)
