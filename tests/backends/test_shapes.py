"""Models of unusual shapes, through the real compilers and runtimes."""

import pytest
import torch

import tiny
from backends.qnn import lower
from eval.metrics import divergence
from runtime.engine import EagerEngine
from runtime.qnn.engine import QnnEngine

CHUNK = 8


@pytest.fixture(scope="module")
def compiler():
    with lower.Compiler() as started:
        yield started


def kl_from_eager(model, engine):
    """Over two prefill chunks and two decode steps."""
    tokens = tiny.random_tokens(2 * CHUNK + 2)
    logits = torch.cat([engine.feed(piece.tolist()) for piece in tokens.split([CHUNK, CHUNK, 1, 1])])
    expected = EagerEngine(model.decoder).feed(tokens.tolist())
    return divergence(expected[:, : tiny.TOKENS], logits[:, : tiny.TOKENS]).mean()


@pytest.mark.parametrize("heads", [2, 1])
def test_one_key_value_head_goes_head_by_head_on_qnn(tmp_path, compiler, monkeypatch, heads):
    monkeypatch.setattr(lower, "BATCHED_SCORES", 0)
    source = tiny.write_checkpoint(tmp_path, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=1)
    model = tiny.quantized(source, 32, effort="none", kv_bits=16)
    compiler.compile(lower.build_program(model, CHUNK), "SM8650", tmp_path / "test.pte")
    with QnnEngine(tmp_path / "test.pte") as engine:
        assert kl_from_eager(model, engine) < 0.002
