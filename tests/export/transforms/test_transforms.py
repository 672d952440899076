import pytest
import torch

import tiny
from eval.metrics import divergence
from export import transforms
from export.solvers import rtn
from export.transforms.balance import balance_readers, balance_writer
from export.transforms.keys import scale_keys
from export.transforms.norms import fold_norm
from export.transforms.values import balance_values
from runtime.checkpoint.load import load_model
from runtime.model.layers import weighted
from runtime.quantized.taps import Encoding
from runtime.quantized.weights import Grid

TRANSFORMS = {
    "fold norms": lambda block: list(map(fold_norm, block.branches)),
    "balance values": lambda block: balance_values(block.self_attn, torch.linalg.qr(torch.randn(2, 32, 32)).Q),
    "balance readers": lambda block: list(map(balance_readers, block.branches)),
    "balance the MLP": lambda block: balance_writer(block.mlp),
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


def test_the_norms_must_be_folded_for_the_rotation_to_keep_the_logits(tied, monkeypatch):
    source, tokens = load_model(tied, 64).decoder, tiny.random_tokens(2, 64)
    folded = (tiny.transformed(source)[0](tokens) - source(tokens)).abs().max()
    monkeypatch.setattr(transforms, "fold_norm", lambda _branch: None)
    assert folded < 0.001 * (tiny.transformed(source)[0](tokens) - source(tokens)).abs().max()


def rounding_kl(source, *names):
    """What it costs to round these layers of the transformed model to 4 bits."""
    decoder, tokens = tiny.transformed(source)[0], tiny.random_tokens(8, 32)
    for name, layer in weighted(decoder).items():
        if name.endswith(names):
            layer.quantize(rtn.solve(layer.matrix(), Grid(4)))
    return divergence(source(tokens).flatten(0, 1), decoder(tokens).flatten(0, 1)).mean()


def plant_outliers(layer):
    """One large weight in each row, in ever different columns, so that no scaling of columns can remove them."""
    rows, columns = layer.shape
    layer.weight[range(rows), torch.arange(rows) * 2 % columns + 1] = 12 * layer.weight.std()


def switch_off_choice(monkeypatch, change):
    choose = transforms.choose
    monkeypatch.setattr(transforms, "choose", lambda *given: change(choose(*given)))


def without_stream(choices):
    return {name: choice for name, choice in choices.items() if name != "stream"}


@pytest.fixture
def source(tmp_path):
    return load_model(str(tiny.write_checkpoint(tmp_path)), 32).decoder


def test_the_streams_rotation_spreads_outliers(source, monkeypatch):
    for block in source.layers:
        plant_outliers(block.mlp.up_proj)
    rotated = rounding_kl(source, "up_proj")
    switch_off_choice(monkeypatch, without_stream)
    assert rotated < 0.7 * rounding_kl(source, "up_proj")


def test_the_values_rotation_spreads_outliers(source, monkeypatch):
    switch_off_choice(monkeypatch, without_stream)
    for block in source.layers:
        plant_outliers(block.self_attn.o_proj)
    rotated = rounding_kl(source, "o_proj")
    unrotated = {f"values.{index}.self_attn": torch.eye(32).expand(2, -1, -1) for index in (0, 1)}
    switch_off_choice(monkeypatch, lambda choices: choices | unrotated)
    assert rotated < 0.7 * rounding_kl(source, "o_proj")


def test_the_values_basis_undoes_an_uneven_one(source, monkeypatch):
    sizes = torch.logspace(-0.75, 0.75, 32)
    for block in source.layers:
        block.self_attn.v_proj.weight *= sizes.repeat(2)[:, None]
        block.self_attn.o_proj.weight /= sizes.repeat(4)
    balanced = rounding_kl(source, "v_proj", "o_proj")
    monkeypatch.setattr(transforms, "balance_values", lambda *_: None)
    assert balanced < 0.3 * rounding_kl(source, "v_proj", "o_proj")


def test_balanced_columns_undo_uneven_mlp_channels(source, monkeypatch):
    sizes = torch.logspace(-0.75, 0.75, 128)
    for block in source.layers:
        block.mlp.up_proj.weight /= sizes[:, None]
        block.mlp.down_proj.weight *= sizes
    balanced = rounding_kl(source, "down_proj")
    monkeypatch.setattr(transforms, "balance_writer", lambda _mlp: None)
    assert balanced < 0.3 * rounding_kl(source, "down_proj")


@pytest.mark.parametrize("name", ["v_proj", "up_proj", "lm_head"])
def test_balanced_columns_move_uneven_gains_back_into_the_norms(source, monkeypatch, name):
    """Without the rotation, as in Gemma. Each gain is large where the stream is small."""
    switch_off_choice(monkeypatch, without_stream)
    sizes = torch.ones(64).index_fill(0, torch.tensor([3, 40]), 20)
    source.embed_tokens.weight /= sizes
    source.norm.weight *= sizes
    for block in source.layers:
        block.self_attn.o_proj.weight /= sizes[:, None]
        block.mlp.down_proj.weight /= sizes[:, None]
        block.input_layernorm.weight *= sizes
        block.post_attention_layernorm.weight *= sizes
    balanced = rounding_kl(source, name)
    monkeypatch.setattr(transforms, "balance_readers", lambda _branch: None)
    monkeypatch.setattr(transforms, "column_sizes", lambda _matrices: torch.ones(64))
    assert balanced < 0.3 * rounding_kl(source, name)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_scaled_keys_suit_an_eight_bit_cache(tmp_path, monkeypatch, family):
    source, tokens = load_model(str(tiny.write_checkpoint(tmp_path, family)), 32).decoder, tiny.random_tokens(8, 32)
    attention = source.layers[0].self_attn
    keys, queries = (attention.k_norm, attention.q_norm) if family == "qwen3" else (attention.k_proj, attention.q_proj)
    keys.weight[::16] *= 40
    queries.weight[::16] /= 40

    def cache_kl():
        decoder, seen = tiny.transformed(source)[0], []
        tap = decoder.layers[0].self_attn.key
        with tap.register_forward_hook(lambda _tap, _inputs, x: seen.append(x.abs().max().item())):
            expected = decoder(tokens).flatten(0, 1)
        tap.encoding = Encoding.covering(-seen[0], seen[0], 8, symmetric=True)
        return divergence(expected, decoder(tokens).flatten(0, 1)).mean()

    scaled = cache_kl()
    monkeypatch.setattr(transforms, "scale_keys", lambda *_: None)
    assert scaled < 0.05 * cache_kl()
