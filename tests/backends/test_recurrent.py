"""Models whose state cannot be rewound, on both backends. Their convolutions and delta nets remember for long."""

import pytest

import tiny
from eval.metrics import divergence
from export import api
from runtime.engines.pte.contents import methods
from runtime.engines.pytorch.eager import EagerEngine
from runtime.engines.runnable import Runnable

CONTEXT = 208


@pytest.fixture(scope="module", params=tiny.RECURRENT)
def source(request, tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("recurrent"), **tiny.RECURRENT[request.param])


@pytest.fixture(scope="module", params=["16a8w", "8da8w"])
def exported(request, source, tmp_path_factory):
    out, chunk = tmp_path_factory.mktemp("bundle") / "out", 24 if request.param == "16a8w" else None
    recipe = api.Recipe(quantization_mode=request.param, effort="quick", prefill_len=chunk, limit=1)
    return out, api.lower(api.quantize(api.load(source, CONTEXT), recipe), out, recipe)


def test_it_verifies_to_the_end_of_its_context(exported):
    out, manifest = exported
    assert manifest["verdict"]["status"] == "verified" and manifest["verification"]["last_position"] == CONTEXT - 1
    assert max(manifest["verification"]["kl"].values()) < 0.004
    if manifest["target"]["backend"] == "qnn":
        assert [method.partitions for method in methods(out / "model.pte")] == [{"QnnBackend": 1}] * 2
        assert manifest["target"]["own_runner_only"] and not manifest["target"]["android_module"]


def test_its_state_is_right_after_padded_chunks_steps_rewinds_and_a_reset(exported):
    tokens = tiny.random_tokens(CONTEXT).tolist()
    expected = EagerEngine(api.load(exported[0]).decoder).feed(tokens)[:, : tiny.TOKENS]
    with Runnable(str(exported[0])).start() as engine:
        calls = [(0, 1), (1, 3), (3, 4), (4, 35), (35, 170), (170, 171), (160, 165), (20, 23), (0, 2)]
        for start, end in calls:
            engine.rewind(start)
            assert divergence(expected[start:end], engine.feed(tokens[start:end])[:, : tiny.TOKENS]).mean() < 0.005
