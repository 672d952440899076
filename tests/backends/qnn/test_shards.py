"""Models that are cut into several HTP contexts."""

from itertools import combinations, pairwise

import numpy as np
import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from executorch.exir._serialize._program import deserialize_pte_binary
from hypothesis import given
from hypothesis import strategies as st

import tiny
from backends.ir.graph import Graph, Tensor
from backends.qnn import shards
from backends.qnn.constants import per_tensor
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import Compiler
from backends.qnn.methods import Methods
from backends.qnn.socs import find_soc
from backends.qnn.target import QnnTarget
from export import llama
from export.weights.plan import base_plan
from runtime.engines.pte.contents import read_contents
from runtime.model.config import parse_config
from runtime.model.decoder import Decoder
from runtime.quantized.taps import Encoding
from runtime.system.errors import Refusal


@pytest.mark.parametrize("inplace", [False, True])
def test_a_sharded_model_matches_the_unsharded_one(tmp_path, inplace):
    """Its layers differ in their masks and rotary tables."""
    shape = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
    model, logits = tiny.quantized(tiny.write_checkpoint(tmp_path, "gemma3_text", num_hidden_layers=3, **shape)), []
    for count in (1, 3):
        (folder := tmp_path / str(count)).mkdir()
        QnnTarget(find_soc("SM8650"), inplace, shards=count).lower(model, folder, for_host=True)
        plans = deserialize_pte_binary((folder / "model.pte").read_bytes()).program.execution_plan
        assert [len(plan.chains[0].instructions) for plan in plans if plan.delegates] == [count] * (2 - inplace)
        with QnnEngine(folder / "emulator.pte") as engine:
            logits.append(torch.cat([engine.feed(piece.tolist()) for piece in tiny.random_tokens(33).split(16)]))
    assert torch.equal(*logits)


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=9))
def test_the_shards_are_the_fewest_that_fit(shares):
    sizes = [share * shards.CONTEXT_LIMIT for share in shares]

    def fits(cuts):
        return all(sum(sizes[a:b]) <= shards.CONTEXT_LIMIT for a, b in pairwise([0, *cuts, len(sizes)]))

    chosen = shards.choose_shards(sizes)
    assert [layer for shard in chosen for layer in shard] == list(range(len(sizes)))
    assert fits([shard.start for shard in chosen[1:]])
    assert len(chosen) == 1 or not any(map(fits, combinations(range(1, len(sizes)), len(chosen) - 2)))


def test_an_8b_model_is_predicted_from_its_shape():
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        decoder = Decoder(parse_config({"model_type": "llama", "vocab_size": 128256, **shape}), 1024)
    sizes = shards.layer_sizes(decoder, base_plan(decoder, tiny.settings().grids))
    assert 4.54e9 < sum(sizes) < 4.54e9 * 1.05 and len(shards.choose_shards(sizes)) == 3
    with pytest.raises(Refusal, match="--shards 3 or more"):
        shards.choose_shards(sizes, 2)


def test_further_methods_cut_a_3b_model_so_that_compiling_takes_no_more_memory():
    shape = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "num_attention_heads": 16}
    with torch.device("meta"):
        decoder = Decoder(
            parse_config({"model_type": "llama", "vocab_size": 128256, "num_key_value_heads": 4, **shape}), 512
        )
    plan = base_plan(decoder, tiny.settings().grids)
    targets = [tiny.settings(further_methods=wanted).target for wanted in (False, True)]
    assert [len(target.cut(decoder, plan)) for target in targets] == [1, 2]
    without, with_them = (target.cost(decoder, 1.9e9, True).compiling_memory for target in targets)
    assert with_them < without


def test_too_many_shards_are_refused_before_any_work(checkpoint, command, tmp_path):
    status, _, errors = command(llama, "--model", checkpoint, "--shards", 3, "-o", tmp_path / "out")
    assert status == 2 and "at most 2" in errors and "Calibration" not in errors


def test_shards_that_spill_share_one_buffer_of_the_largest_size(tmp_path):
    """Each shard needs all of a tensor twice over, and that is larger than the HTP's own memory."""
    graph, grid = Graph(), per_tensor(Encoding(1e-3, 2**15, 16))
    graph.inputs = [Tensor(f"x{rows}", (1, 1, rows, rows), grid) for rows in (1024, 1536)]
    for stage, x in enumerate(graph.inputs):
        graph.stage = stage
        y = graph.add("Sigmoid", f"{x.name}.y", [x], x.shape, per_tensor(Encoding(2**-16, 0, 16)))
        turned = graph.add(
            "Transpose", f"{x.name}.t", [y], x.shape, y.quantization, perm=np.array([0, 1, 3, 2], "uint32")
        )
        graph.outputs.append(graph.add("ElementWiseAdd", f"{x.name}.out", [y, turned], x.shape, grid))
    with Compiler() as compiler:
        compiler.compile(Methods({"forward": graph}, {}, [range(1), range(1, 2)]), "QCM6490", tmp_path / "a.pte")
        contents = read_contents(tmp_path / "a.pte")
        delegates = contents.program.execution_plan[0].delegates
        contexts = [contents.segment(delegate.processed.index) for delegate in delegates]
        needs = [compiler.call("backends.qnn.host.system:open_context", context).spill_fill for context in contexts]
    settings = [flatbuffer_to_option(each.compile_specs[0].value).backend_options.htp_options for each in delegates]
    assert 0 < needs[0] < needs[1]
    assert [(each.use_multi_contexts, each.max_sf_buf_size) for each in settings] == [(True, needs[1])] * 2
