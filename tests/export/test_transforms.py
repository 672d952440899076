import pytest
import torch

import tiny
from export.transforms.balance import balance_columns, balance_values
from export.transforms.keys import scale_keys
from export.transforms.norms import fold_norms
from runtime.checkpoint.load import load_model

TRANSFORMS = {
    "fold norms": fold_norms,
    "balance values": lambda block: balance_values(block.self_attn, torch.linalg.qr(torch.randn(2, 32, 32)).Q),
    "balance columns": balance_columns,
    "balance keys": lambda block: scale_keys(block.self_attn, (torch.rand(2, 16) + 0.1).repeat(1, 2)),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return str(tiny.write_checkpoint(folder, tie_word_embeddings=True, attention_bias=True, mlp_bias=True))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_changes_the_weights_and_keeps_the_logits(name, tied):
    decoder, tokens = load_model(tied, 64).decoder, tiny.random_tokens(2, 64)
    before = {key: tensor.clone() for key, tensor in decoder.state_dict().items()}
    TRANSFORMS[name](decoder.layers[1])
    torch.testing.assert_close(decoder(tokens), tiny.transformers_logits(tied, tokens), atol=2e-4, rtol=0)
    assert any(not torch.allclose(tensor, before[key]) for key, tensor in decoder.state_dict().items())


def test_all_together_keep_the_logits_of_a_tied_model_and_leave_the_source_alone(tied):
    source, tokens = load_model(tied, 64).decoder, tiny.random_tokens(2, 64)
    before = {key: tensor.clone() for key, tensor in source.state_dict().items()}
    whole, _ = tiny.transformed(source, seed=1)
    torch.testing.assert_close(whole(tokens), tiny.transformers_logits(tied, tokens), atol=2e-4, rtol=0)
    assert not torch.allclose(whole.lm_head.weight, whole.embed_tokens.weight)
    assert not torch.allclose(whole.embed_tokens.weight, source.embed_tokens.weight)
    assert all(torch.equal(tensor, before[key]) for key, tensor in source.state_dict().items())


def test_the_rotation_lays_the_sink_flat(checkpoint):
    decoder = load_model(checkpoint, 64).decoder
    decoder.layers[0].mlp.down_proj.bias[7] = 5000
    sink = tiny.transformed(decoder)[0].hidden(tiny.random_tokens(1, 1))
    assert sink.abs().max() < 1.05 * sink.abs().min()
