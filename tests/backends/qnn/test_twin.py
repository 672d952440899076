"""The phone's file, which the emulator cannot load, against the twin that it ran."""

import hashlib
import json
from dataclasses import replace

import pytest

import tiny
from backends.qnn.lower import Compiler, build_program
from backends.qnn.target import QnnTarget
from export import llama
from runtime.engines.pte.contents import read_contents
from runtime.system.errors import HalfbyteError

SOC, SHARDS = "SM8650", [range(1), range(1, 2)]


@pytest.fixture(scope="module")
def compiler():
    with Compiler() as process:
        yield process


@pytest.fixture(scope="module")
def model(checkpoint):
    return tiny.quantized(checkpoint, 32)


@pytest.fixture(scope="module")
def sound(model, compiler, tmp_path_factory):
    """The folder of both files, and the digests of the phone's contexts."""
    folder, program = tmp_path_factory.mktemp("twins"), build_program(model, 8, SHARDS)
    compiler.compile(program, SOC, folder / "emulator.pte")
    return folder, compiler.compile(program, SOC, folder / "model.pte", shared_weights=True).digests


@pytest.fixture
def compare(sound, compiler):
    def run(path, digests=sound[1]):
        return compiler.call("backends.qnn.host.twin:compare", path, sound[0] / "emulator.pte", SOC, digests, False)

    return run


def test_a_sound_file_holds_all_of_its_twins_weights(sound, compare):
    twin = compare(sound[0] / "model.pte")
    packed_layers = 2 * (64 * (128 + 64 + 64) + 128 * 64 + 3 * 64 * 128) // 2
    assert twin.contexts == 2 and twin.as_compiled and twin.weight_bytes > 2 * packed_layers  # once for each method


def test_one_wrong_bit_is_found_wherever_it_is(sound, compare, tmp_path):
    data, path = (sound[0] / "model.pte").read_bytes(), tmp_path / "model.pte"
    for at in range(4, len(data), len(data) // 6):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(HalfbyteError):
            compare(path)


def test_a_truncated_file_is_found(sound, compare, tmp_path):
    (path := tmp_path / "model.pte").write_bytes((sound[0] / "model.pte").read_bytes()[:-1])
    with pytest.raises(HalfbyteError, match="cut short"):
        compare(path)


def swap_shards(program):
    for plan in program.execution_plan:
        plan.delegates.reverse()


def change_a_constant(program):
    next(plan for plan in program.execution_plan if plan.name == "get_eos_id").values[0].val.int_val += 1


@pytest.mark.parametrize(
    ("fault", "cause"), [(swap_shards, "ports and encodings of kv_forward"), (change_a_constant, "get_eos_id differs")]
)
def test_a_fault_around_the_contexts_is_named(sound, compare, tmp_path, fault, cause):
    contents = read_contents(sound[0] / "model.pte")
    fault(contents.program)
    contents.write(path := tmp_path / "model.pte", contexts_of(contents))
    with pytest.raises(HalfbyteError, match=cause):
        compare(path)


def contexts_of(contents):
    return {index: contents.segment(index) for index in (1, 2)}  # segment 0 is for constant tensors


def other_weight(program):
    ops = program.graphs["kv_forward"].ops
    weight = next(x for op in ops for x in op.inputs if "layers.1.mlp.up_proj.weight" in x.name)
    weight.data = weight.data.copy()
    weight.data[0, 0, 0, 0] ^= 1


def other_encoding(program):
    for graph in program.graphs.values():
        mask = graph.inputs[1]
        mask.quantization = replace(mask.quantization, scales=mask.quantization.scales / 2)


@pytest.mark.parametrize(
    ("fault", "cause"), [(other_weight, "2 of 2 lacks ... bytes of the weights"), (other_encoding, "encodings")]
)
def test_another_program_is_found_though_it_is_as_compiled(model, compiler, compare, tmp_path, fault, cause):
    fault(program := build_program(model, 8, SHARDS))
    compiled = compiler.compile(program, SOC, tmp_path / "model.pte", shared_weights=True)
    with pytest.raises(HalfbyteError, match=cause):
        compare(tmp_path / "model.pte", compiled.digests)


def test_another_soc_is_found_in_the_spec_and_in_the_contexts(model, sound, compiler, compare, tmp_path):
    path = tmp_path / "model.pte"
    compiled = compiler.compile(build_program(model, 8, SHARDS), "SM8750", path, shared_weights=True)
    with pytest.raises(HalfbyteError, match="compile spec differs"):
        compare(path, compiled.digests)
    read_contents(sound[0] / "model.pte").write(path, contexts_of(read_contents(path)))
    with pytest.raises(HalfbyteError, match="compiled for a SoC other than SM8650"):
        compare(path, compiled.digests)


def test_the_phones_file_lets_a_runner_share_its_buffers(sound, compiler):
    plan = read_contents(sound[0] / "model.pte").program.execution_plan[0]
    read = "executorch.backends.qualcomm.serialization.qc_schema_serialize:flatbuffer_to_option"
    assert all(compiler.call(read, delegate.compile_specs[0].value).shared_buffer for delegate in plan.delegates)


def test_the_manifest_says_what_was_shown_of_each_file(bundle):
    found = json.loads((bundle[0] / "manifest.json").read_text())["verification"]
    assert found["twin"]["contexts"] == 1 and found["twin"]["weight_bytes"] > 0 and found["last_position"] == 159
    files = {name: hashlib.sha256((bundle[0] / name).read_bytes()).hexdigest() for name in found["sha256"]}
    assert found["sha256"] == files and files.keys() == {"model.pte", "emulator.pte"}


def test_two_thirds_of_the_file_zeroed_fail_the_export(checkpoint, command, tmp_path, monkeypatch):
    lower = QnnTarget.lower

    def damaging(target, model, folder, for_host):
        facts, data = lower(target, model, folder, for_host), (folder / "model.pte").read_bytes()
        (folder / "model.pte").write_bytes(data[: len(data) // 3].ljust(len(data), b"\0"))
        return replace(facts, file_sha256=hashlib.sha256((folder / "model.pte").read_bytes()).hexdigest())

    monkeypatch.setattr(QnnTarget, "lower", damaging)
    flags = "--effort none --max_seq_len 32 --limit 1 --max-kl 99"
    status, out, errors = command(llama, "--model", checkpoint, "-o", tmp_path / "out", *flags.split())
    assert status == 1 and "model.pte is not the program that was verified" in out + errors
