"""Every stage of the solver, and shards, on models with recurrent state or shared caches."""

import pytest
import torch

import tiny
from export import api
from export.transforms import Transformed
from export.weights.layerwise import LayerwiseFit
from export.weights.plan import base_plan
from export.workspace.steps import Work
from runtime.model.layers import quantized_weights

FAMILIES = tiny.RECURRENT | {"gemma 4": tiny.GEMMA_4}


@pytest.fixture(scope="module", params=FAMILIES)
def source(request, tmp_path_factory):
    """A delta net's head that forgets at once gives only the sign of q . k, which any rounding flips. So none does."""
    folder = tiny.write_checkpoint(tmp_path_factory.mktemp("family"), **FAMILIES[request.param])
    with tiny.editing(folder) as model:
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.clamp_(max=-3)
    return folder


@pytest.mark.parametrize("options", [{"effort": "max"}, {"quantization_mode": "int4-autoround", "iterations": 8}])
def test_the_stages_that_train_beat_rounding_to_nearest(source, options):
    plain = tiny.quantized(source, 32, quantization_mode="int4-rtn", effort="none")
    trained = tiny.quantized(source, 32, **{"quantization_mode": "int4", "calibration_samples": 32} | options)
    exact = api.load(source, 32)
    assert api.evaluate(trained, reference=exact, limit=8).kl < api.evaluate(plain, reference=exact, limit=8).kl


def test_state_and_lent_caches_cross_shards(source, tmp_path):
    recipe = api.Recipe(quantization_mode="16a8w", effort="none", shards=2, limit=1)
    manifest = api.lower(api.quantize(api.load(source, 48), recipe), tmp_path, recipe)
    assert len(manifest["target"]["shards"]) == 2 and max(manifest["verification"]["kl"].values()) < 0.005


def test_a_fit_that_was_stopped_goes_on_with_the_caches_that_were_lent(tmp_path, monkeypatch):
    decoder, options = api.load(tiny.write_checkpoint(tmp_path, **tiny.GEMMA_4), 32).decoder, tiny.settings()
    fit = LayerwiseFit(Transformed(decoder, {}), base_plan(decoder, options.grids), options.solver, 0.0, None)
    samples, fit_block = tiny.random_tokens(8, 32), LayerwiseFit.fit_block
    expected = quantized_weights(fit.run(samples, Work(tmp_path / "whole")).decoder)

    def stopping(self, fitter, index, *rest):
        if index == 3:
            raise KeyboardInterrupt
        return fit_block(self, fitter, index, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LayerwiseFit, "fit_block", stopping)
        fit.run(samples, Work(tmp_path / "stopped"))
    found = quantized_weights(fit.run(samples, Work(tmp_path / "stopped")).decoder)
    assert all(torch.equal(found[name].codes, weight.codes) for name, weight in expected.items())
