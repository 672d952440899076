"""The methods that only our runner calls: a tree of drafts, and shorter contexts."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from backends.qnn.contract import TREE_WIDTH, Shape, further_shapes
from backends.qnn.host.engine import QnnEngine, among_decoys
from backends.qnn.host.further import Twins
from export import api
from runtime import bundle as bundles
from runtime.decoding.loop import Decoding
from runtime.decoding.timing import time_once
from runtime.engines.pte.contents import methods
from runtime.engines.runnable import Runnable
from runtime.model import masks
from runtime.records.verdict import Status, judge
from runtime.system.errors import HalfbyteError


def test_only_the_phones_file_has_the_tree_and_it_is_verified(bundle):
    folder, manifest = bundle
    stock = ["kv_forward", "prefill_forward"]
    assert [method.name for method in methods(folder / "emulator.pte")] == stock
    assert [method.name for method in methods(folder / "model.pte")] == [*stock, "forward_16_of_160"]
    assert manifest["verification"]["kl"]["forward_16_of_160 at its context's end"] < 0.002


def test_for_lookahead_the_stock_runners_decoding_method_is_the_tree(bundle, tmp_path):
    recipe = api.Recipe(lookahead=True, prefill_len=64, limit=4, max_kl=1)
    api.lower(api.load(bundle[0] / "quantized"), tmp_path / "out", recipe)
    tokens = {method.name: method.inputs[0] for method in methods(tmp_path / "out" / "model.pte")}
    assert tokens == {"kv_forward": "int [1, 16]", "prefill_forward": "int [1, 64]", "forward_1_of_160": "int [1, 1]"}
    assert judge(bundles.read_manifest(tmp_path / "out")).status is Status.VERIFIED


def test_they_can_be_left_out(bundle):
    model = api.load(bundle[0] / "quantized")
    assert len(tiny.settings().target.build(model).graphs) == 3
    program = tiny.settings(further_methods=False).target.build(model)
    assert list(program.graphs) == ["kv_forward", "prefill_forward"] and "get_draft_table" not in program.constants


def test_a_bundle_drafts_on_the_emulator_with_the_table_of_its_checkpoint(echo_bundle):
    model = Runnable(str(echo_bundle))
    with model.start() as engine:
        assert len(engine.drafts.rows) and np.array_equal(engine.drafts.rows, model.opened.load().drafts.rows)
        prompt = model.tokenizer.encode("one two " * 6)
        rates = [time_once(engine, model.tokenizer, prompt, 24, Decoding(speculate=on)) for on in (False, True)]
    assert rates[0].tokens_per_call == 1 < rates[1].tokens_per_call


def test_a_further_method_that_is_not_its_twin_is_found(bundle):
    model, program = api.load(bundle[0] / "quantized"), bundles.read_manifest(bundle[0]).target
    tap = model.decoder.layers[0].self_attn.key
    tap.encoding = replace(tap.encoding, scale=2 * tap.encoding.scale)
    with QnnEngine(
        bundle[0] / "emulator.pte", Twins(lambda: model.decoder, program, bundle[0] / "model.pte")
    ) as engine:
        engine.forced_method = "forward_16_of_160"
        with pytest.raises(HalfbyteError, match="ports and encodings of forward_16_of_160"):
            engine.feed([5, 6, 7])


@given(prefill=st.integers(1, 1024), context=st.integers(2048, 32768))
def test_every_further_method_has_a_past_and_a_name_of_its_own(prefill, context):
    shapes = further_shapes(prefill, context)
    assert len({shape.method for shape in shapes}) == len(shapes) <= 7
    assert all(shape.width <= shape.past and shape.context <= context for shape in shapes)
    assert (Shape(TREE_WIDTH, 512) in shapes) == (prefill > TREE_WIDTH)


@given(tokens=st.lists(st.integers(0, 9), min_size=1, max_size=16))
def test_a_path_among_decoys_sees_only_itself(tokens):
    tree, path = among_decoys(tokens, 16)
    assert [tree.tokens[node] for node in path] == tokens and len(tree.tokens) == min(16, 2 * len(tokens) - 1)
    assert np.flatnonzero(masks.ancestors(tree.parents)[path[-1]]).tolist() == path


def test_methods_that_take_turns_in_the_emulator_give_the_same_logits(bundle, monkeypatch):
    """As those of a model of billions of weights must."""

    def logits():
        with QnnEngine(bundle[0] / "emulator.pte") as engine:
            return [engine.feed(tiny.random_tokens(count).tolist()) for count in (20, 1, 1, 9, 1)]

    expected = logits()
    monkeypatch.setattr("backends.qnn.host.engine.ROOMY_BYTES", 0)
    assert all(map(torch.equal, logits(), expected, strict=True))
