"""Activation ranges at contexts longer than what is read."""

import pytest
import torch

import tiny
from export import api
from export.calibration.samples import Calibration
from export.quantize import observers
from export.quantize.activations import quantize_activations
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.hooks import watching
from runtime.model.kv_cache import KVCache

READ, CONTEXT = 64, 2048


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("long"), num_hidden_layers=1, max_position_embeddings=2**15)


def test_the_made_up_past_is_what_a_first_layer_would_have_cached(source):
    decoder, tokens = api.load(source, CONTEXT).decoder, tiny.random_tokens(1, READ)
    read, whole = KVCache(READ), KVCache(CONTEXT)
    decoder(tokens, 0, [{"self_attn": read}])
    decoder(torch.cat([tokens[:, :1], tokens[:, 1:].repeat(1, CONTEXT)], 1)[:, :CONTEXT], 0, [{"self_attn": whole}])
    repeated = observers.RepeatedCache(read, CONTEXT, decoder.layers[0].self_attn, CONTEXT)
    keys, values = repeated.extend(read.keys[:, :, :0].mT, read.values[:, :, :0])
    assert torch.allclose(keys.mT, whole.keys, atol=2e-3) and torch.allclose(values, whole.values, atol=1e-5)


def test_the_keys_range_holds_to_the_last_position(source):
    """One slow pair of channels is large. It has hardly turned within the tokens that are read."""
    decoder, tokens = api.load(source, CONTEXT).decoder, tiny.random_tokens(READ).tolist()
    attention = decoder.layers[0].self_attn
    bias = torch.zeros(attention.k_proj.shape[0])
    bias[12] = bias[28] = 50.0
    attention.k_proj.bias = torch.nn.Parameter(bias)
    _, high = observers.observe(decoder, [tokens], tiny.random_tokens(1, 2))["layers.0.self_attn.key"]
    true = observers.Observer()
    with watching({attention.key: true}):
        EagerEngine(decoder).read(tiny.random_tokens(CONTEXT, seed=1).tolist())
    assert true.high > 68 and high == pytest.approx(true.high, rel=0.03)


def test_attention_scores_grow_no_faster_than_the_context(source):
    def scores(context):
        model, sizes = api.load(source, context), []
        samples = tiny.random_tokens(16, 128)
        with watching({model.decoder.layers[0].self_attn.attend.scores: lambda x: sizes.append(x.numel())}):
            quantize_activations(
                model, Calibration(samples, samples, samples, "the model"), tiny.settings(kv_bits=8).target
            )
        return sum(sizes)

    assert scores(8192) < 2 * scores(4096)
