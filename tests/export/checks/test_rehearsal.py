"""Preflight builds the graphs on shapes alone."""

import pytest
import torch

import tiny
from backends.ir import trace
from backends.qnn import heads
from export import api, llama
from export.checks.rehearsal import rehearse, stand_in
from export.transforms import keys
from export.weights.plan import base_plan
from runtime.model.layers import weighted
from runtime.model.norm import RMSNorm
from runtime.quantized.taps import encodings


def test_a_graph_that_cannot_be_built_is_refused_before_any_work(checkpoint, command, tmp_path, monkeypatch):
    monkeypatch.delitem(heads.HEAD_VISITORS, torch.ops.aten.sigmoid.default)
    status, _, errors = command(llama, "--model", checkpoint, "--max_seq_len", 64, "-o", tmp_path / "out")
    assert status == 2 and "No visitor builds aten.sigmoid" in errors
    assert "Calibration" not in errors and not list(tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["16a4w", "8da4w"])
def test_it_leaves_the_model_alone_and_the_lowering_nothing_to_trace(checkpoint, monkeypatch, mode):
    monkeypatch.setattr(trace, "TRACES", {})
    monkeypatch.setattr(keys, "LEAST_GAIN", torch.inf)  # an offset is an op that only calibration can call for
    model, options = api.load(checkpoint, 64), tiny.settings(quantization_mode=mode, effort="none")
    tokens = tiny.random_tokens(1, 8)
    logits = model.decoder(tokens)
    rehearse(model, base_plan(model.decoder, options.grids), options.target)
    assert not model.is_quantized and not encodings(model.decoder) and torch.equal(model.decoder(tokens), logits)

    rehearsed = set(trace.TRACES)
    options.target.build(tiny.quantized(checkpoint, quantization_mode=mode, effort="none"))
    assert rehearsed and set(trace.TRACES) == rehearsed


def test_it_takes_no_memory_for_weights(checkpoint):
    """The MLP is declared so wide that no machine could hold it."""
    model, options = api.load(checkpoint, 64), tiny.settings(quantization_mode="8da4w")
    for name, layer in weighted(model.decoder).items():
        if ".mlp." in name:
            layer.shape, layer.bias = tuple(2**34 if size == 128 else size for size in layer.shape), None
    graph = options.target.build(stand_in(model, base_plan(model.decoder, options.grids)))
    assert max(op.output.shape[-1] for op in graph.ops) == 2**34


def test_parts_that_differ_in_a_setting_or_a_shape_share_no_trace():
    def width_and_eps(width, eps):
        program = trace.trace(RMSNorm(width, eps), RMSNorm.__call__, [torch.empty(1, width, device="meta")])
        (norm,) = (node for node in program.graph.nodes if node.target == torch.ops.aten.rms_norm.default)
        return norm.meta["val"].shape[1], norm.args[-1]

    cases = [(4, 1e-5), (8, 1e-5), (4, 1e-6)]
    assert [width_and_eps(*case) for case in cases] == cases
