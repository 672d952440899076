"""The real compiler and the real emulator, on tiny models."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from executorch.backends.qualcomm.serialization.qc_schema import _soc_info_table
from executorch.exir._serialize._program import deserialize_pte_binary

import tiny
from backends.qnn import heads
from backends.qnn.contract import further_shapes
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import Compiler, build_program, compile_program
from backends.qnn.probe import first_divergence
from backends.qnn.script import concat_script, emulator_runs
from backends.qnn.socs import SOCS, find_soc
from export.calibration.samples import gather
from export.checks.program import script_text, verify
from export.quantize.activations import quantize_activations
from runtime.checkpoint.load import load_model
from runtime.model.activations import spikes
from runtime.quantized.weights import QuantizedWeight
from runtime.system.errors import HalfbyteError, Refusal

CHUNK = 16


@pytest.fixture(scope="module")
def model(checkpoint):
    return tiny.quantized(checkpoint)


def script(model):
    calls = concat_script(model.decoder, CHUNK)
    return script_text(model.tokenizer, model.decoder.context, calls), [(call.start, call.end) for call in calls]


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    def run(model, program):
        compiler.compile(program, "SM8650", path := tmp_path_factory.mktemp("verified") / "test.pte")
        with QnnEngine(path) as engine:
            return verify(model, emulator_runs(model.decoder, engine), script(model)[0], path.name)

    with Compiler() as compiler:
        yield run


def test_each_method_is_one_delegate_call_in_the_stock_contract(bundle):
    program = deserialize_pte_binary((bundle[0] / "model.pte").read_bytes()).program
    plans = {plan.name: plan for plan in program.execution_plan}
    for method, n in (("kv_forward", 1), ("prefill_forward", 64)):
        plan = plans[method]
        assert [type(step.instr_args).__name__ for step in plan.chains[0].instructions] == ["DelegateCall"]
        ports = [plan.values[index].val for index in plan.inputs + plan.outputs]
        inputs = [[1, n], [1, 1, n, 160], [1, n], *[[1, 2, 32, 160 - n]] * 2, *[[1, 2, 160 - n, 32]] * 2]
        assert [port.sizes for port in ports] == [*inputs, [1, n, 288], *[[1, 2, 32, n]] * 2, *[[1, 2, n, 32]] * 2]
        kinds = ["INT", "UINT16", "INT", *["BYTE"] * 4, "UINT16", *["BYTE"] * 4]
        assert [port.scalar_type.name for port in ports] == kinds
        assert all(port.allocation_info is None for port in ports)
    assert {"get_n_layers", "get_logits_scale", "get_logits_zero_point", "get_kv_io_bit_width"} <= plans.keys()
    assert len({d.data for d in program.backend_delegate_data}) == 1


def test_the_main_job_matches_eager_on_the_emulator(bundle):
    """Its chunks are 64 tokens, and the compiler tiles by 32."""
    verification = bundle[1]["verification"]
    assert len(verification["kl"]) == 5 and max(verification["kl"].values()) < 0.002


def test_a_cache_has_one_encoding_in_and_out_of_both_methods(model):
    graphs = build_program(model, CHUNK).graphs.values()
    for index in range(4):
        ports = [port for graph in graphs for port in (graph.inputs[3 + index], graph.outputs[1 + index])]
        assert len({(port.quantization.scales[0], port.quantization.zero) for port in ports}) == 1
    for graph in graphs:
        assert graph.inputs[1].quantization.zero == 65535


@pytest.mark.parametrize(
    "options",
    [
        {"quantization_mode": "16a8w", "kv_bits": 16},
        {
            "group_size": 32,
            "head_bits": 4,
            "embedding_bits": 4,
            "pin": ("*.v_proj=8", "*.0.*.o_proj=4", "*.q_proj=4g16", "*.k_proj=4g64", "*.down_proj=4g128"),
        },
    ],
    ids=["8-bit weights and a 16-bit cache", "blocks and mixed precision"],
)
def test_other_grids_match_eager(checkpoint, verified, options):
    model = tiny.quantized(checkpoint, **options)
    assert max(verified(model, build_program(model, CHUNK)).kl.values()) < 0.002


def test_a_spiking_channel_takes_the_side_path(checkpoint, verified):
    model, options = tiny.quantized(checkpoint, group_size=32), tiny.settings(kv_bits=16)
    gate = model.decoder.layers[1].mlp.gate_proj
    gate.bias[5] = 60.0
    quantize_activations(model, gather(model, options.calibration, [], 0), options.target)
    assert [5 in channels for channels in spikes(model.decoder)] == [False, True]
    assert max(verified(model, build_program(model, CHUNK)).kl.values()) < 0.002


def test_the_graph_floors_padding_rows(bundle, checkpoint):
    tokens = tiny.random_tokens(64)
    assert (tiny.transformers_logits(checkpoint, tokens[None]).argmax(-1) >= tiny.TOKENS).any()
    with QnnEngine(bundle[0] / "emulator.pte") as engine:
        logits = engine.feed(tokens.tolist())
    assert logits[:, tiny.TOKENS :].max() < logits[:, : tiny.TOKENS].min()


def tensors(program, part):
    return {t for graph in program.graphs.values() for op in graph.ops for t in op.inputs if part in t.name}


def corrupt_scale(program):
    for tensor in tensors(program, "layers.1.mlp.down_proj.weight"):
        tensor.quantization = replace(tensor.quantization, scales=tensor.quantization.scales * 2)


def shallow_mask(program):
    for tensor in tensors(program, "hidden_by"):
        tensor.data = np.full_like(tensor.data, tensor.quantization.zero)


def backward_rope(program):
    for tensor in tensors(program, "positions.k_sin"):
        if tensor.data is not None:
            tensor.data = np.roll(tensor.data, tensor.shape[1] // 2, axis=1)


@pytest.mark.parametrize(
    ("fault", "place"),
    [(corrupt_scale, "layer 1's MLP"), (shallow_mask, "layer 0's attention"), (backward_rope, "layer 0's attention")],
)
def test_verification_catches_a_fault_and_names_its_layer(model, verified, fault, place):
    program = build_program(model, CHUNK)
    sound = program.fingerprint
    fault(program)
    assert program.fingerprint != sound
    assert first_divergence(model, program, find_soc("SM8650"), *script(model)).startswith(
        f"They first part in {place}"
    )
    assert "does not match the eager model" in verified(model, program).failures()[0]


def test_an_op_that_qnn_rejects_is_named(model, tmp_path):
    program = build_program(model, CHUNK)
    ops = program.graphs["kv_forward"].ops
    next(op for op in ops if op.kind == "Softmax" and "layers.1" in op.name).params["axis"] = np.uint32(7)
    with pytest.raises(HalfbyteError, match=r"rejects the op layers\.1\.self_attn\.attend\.softmax\.head0 \(Softmax\)"):
        compile_program(program, "SM8650", tmp_path / "test.pte")


def test_an_op_without_a_visitor_is_named(model, monkeypatch):
    monkeypatch.delitem(heads.HEAD_VISITORS, torch.ops.aten.sigmoid.default)
    with pytest.raises(Refusal, match=r"aten\.sigmoid\.default, which layers\.0\.mlp"):
        build_program(model, CHUNK)


def test_the_file_holds_the_codes_and_scales_that_were_checked(bundle):
    model = load_model(str(bundle[0] / "quantized"), 160)
    program = build_program(model, 64, further=further_shapes(64, 160))
    assert program.fingerprint == bundle[1]["target"]["ops_sha256"]
    (stored,) = tensors(program, "layers.0.mlp.up_proj.weight")
    weight: QuantizedWeight = model.decoder.layers[0].mlp.up_proj.quantized
    assert np.array_equal(stored.data[0, 0].T, weight.codes)
    assert np.array_equal(stored.quantization.scales, weight.scales[:, 0])


def test_every_other_htp_generation_compiles_both_caches(model, tmp_path):
    programs = build_program(model, CHUNK), build_program(model, 1)
    with Compiler() as compiler:
        for soc, program in product(map(find_soc, ["SM8350", "SM8450", "SM8550", "SM8750", "SM8850"]), programs):
            compiled = compiler.compile(program, soc.model, tmp_path / "test.pte", soc.shares_weights)
            assert all(traffic["read_total"] > traffic["floor"] for traffic in compiled.traffic.values())


def test_the_manifest_gives_the_traffic_beside_its_floor(bundle):
    decode = bundle[1]["target"]["traffic"]["kv_forward"]
    weights = (
        2 * (64 * (128 + 64 + 64) + 128 * 64 + 3 * 64 * 128) // 2 + (6 * 32 + 3 * 32 // 2) * 64
    )  # 3 of 9 bands are 4-bit
    assert decode["floor"] == weights + 2 * 2 * 64 * 159
    assert decode["floor"] < decode["read_total"] and decode["spill"] == 0


def test_the_manifest_has_cycles_only_for_a_soc_that_estimates_them(model, bundle, tmp_path):
    assert bundle[1]["target"]["cycles"] is None
    cycles = compile_program(build_program(model, CHUNK), "SA8797", tmp_path / "test.pte", shared_weights=True).cycles
    assert 0 < cycles["kv_forward"] < cycles["prefill_forward"]


def test_the_soc_table_is_that_of_executorch():
    known = {chip.name: int(info.htp_info.htp_arch) for chip, info in _soc_info_table.items()}
    assert {soc.model: soc.htp for soc in SOCS} == known
    assert find_soc("Snapdragon 8 gen 3") == find_soc("sm8650")
    assert find_soc("8+ Gen 1") != find_soc("8 Gen 1")
