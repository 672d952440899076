import pytest
import torch

import tiny
from export.transforms import transform
from export.transforms.balance import balance_columns, balance_values
from export.transforms.keys import balance_keys
from export.transforms.norms import fold_norms, untie
from export.transforms.rotate import rotate_stream, stream_rotation
from runtime.checkpoint.load import load_model


def rotate(decoder):
    fold_norms(decoder)
    rotate_stream(decoder, stream_rotation(decoder, torch.Generator().manual_seed(0)))


TRANSFORMS = {
    "fold norms": fold_norms,
    "rotate the stream": rotate,
    "balance values": lambda decoder: balance_values(decoder, torch.Generator().manual_seed(0)),
    "balance columns": balance_columns,
    "balance keys": lambda decoder: balance_keys(decoder, tiny.random_tokens(2, 16)),
    "all": lambda decoder: transform(decoder, seed=1),
}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tied")
    return str(tiny.write_checkpoint(folder, tie_word_embeddings=True, attention_bias=True, mlp_bias=True))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_changes_the_weights_and_keeps_the_logits(name, tied):
    decoder, tokens = load_model(tied, 64).decoder, tiny.random_tokens(2, 64)
    before = {key: tensor.clone() for key, tensor in decoder.state_dict().items()}
    TRANSFORMS[name](decoder)
    torch.testing.assert_close(decoder(tokens), tiny.transformers_logits(tied, tokens), atol=2e-4, rtol=0)
    assert any(not torch.allclose(tensor, before[key]) for key, tensor in decoder.state_dict().items())


def test_untying_gives_the_head_its_own_weights(tied):
    decoder = load_model(tied, 64).decoder
    assert decoder.lm_head.weight.data_ptr() == decoder.embed_tokens.weight.data_ptr()
    untie(decoder)
    assert decoder.lm_head.weight.data_ptr() != decoder.embed_tokens.weight.data_ptr()
    assert torch.equal(decoder.lm_head.weight, decoder.embed_tokens.weight)


def test_the_rotation_lays_the_sink_flat(checkpoint):
    decoder = load_model(checkpoint, 64).decoder
    decoder.layers[0].mlp.down_proj.bias[7] = 5000
    rotate(decoder)
    sink = decoder.hidden(tiny.random_tokens(1, 1))
    assert sink.abs().max() < 1.05 * sink.abs().min()
