import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from backends.qnn.parts import ConcatCache
from runtime.checkpoint.load import load_model
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.activations import set_spikes
from runtime.system.errors import Refusal

LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no grouping": {"num_key_value_heads": 4},
    "llama 3.2": {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32, "rope_theta": 500.0}},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}},
    "bfloat16": {"dtype": torch.bfloat16},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_float_logits_are_those_of_transformers(variant, tmp_path):
    tiny.write_checkpoint(tmp_path, **VARIANTS[variant])
    tokens = tiny.random_tokens(2, 100)
    expected = tiny.transformers_logits(tmp_path, tokens)
    torch.testing.assert_close(load_model(str(tmp_path), 128).decoder(tokens), expected, atol=1e-4, rtol=0)
    assert expected.softmax(-1).amax(-1).mean() > 0.2  # peaked, so that a match means something


def test_a_real_model_matches_transformers():
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = load_model(source, 64)
    tokens = torch.tensor([model.tokenizer.encode_chat([{"role": "user", "content": "Name a colour."}])])
    torch.testing.assert_close(model.decoder(tokens), tiny.transformers_logits(source, tokens), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def decoder(checkpoint):
    return load_model(checkpoint, 64).decoder


@given(cuts=st.sets(st.integers(1, 63), max_size=6))
def test_cached_pieces_give_the_logits_of_the_whole_sequence(decoder, cuts):
    tokens, engine = tiny.random_tokens(64), EagerEngine(decoder)
    pieces = [engine.feed(piece.tolist()) for piece in tokens.tensor_split(sorted(cuts))]
    torch.testing.assert_close(torch.cat(pieces), decoder(tokens[None])[0], atol=1e-4, rtol=0)


def test_concat_cache_gives_the_logits_of_the_whole_sequence(decoder):
    tokens = tiny.random_tokens(1, 20)
    first = [ConcatCache(torch.empty(1, 2, 32, 0), torch.empty(1, 2, 0, 32)) for _ in decoder.layers]
    decoder(tokens[:, :15], 0, [{"self_attn": cache} for cache in first])
    rest = decoder(tokens[:, 15:], 15, [{"self_attn": ConcatCache(*cache.new)} for cache in first])
    torch.testing.assert_close(rest, decoder(tokens)[:, 15:], atol=1e-4, rtol=0)


def test_the_side_path_for_spikes_keeps_the_float_logits(checkpoint):
    decoder, tokens = load_model(checkpoint, 64).decoder, tiny.random_tokens(1, 20)
    set_spikes(decoder, [[3, 77], []])
    torch.testing.assert_close(decoder(tokens), tiny.transformers_logits(checkpoint, tokens), atol=1e-4, rtol=0)


def test_feeding_past_the_context_is_refused(decoder):
    with pytest.raises(Refusal, match="65 tokens do not fit"):
        EagerEngine(decoder).feed([5] * 65)
