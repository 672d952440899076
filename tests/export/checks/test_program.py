"""Faults that only show late in the context, or at a window's edge, injected into real programs."""

from dataclasses import replace

import pytest
import torch

import tiny
from backends.qnn import target as qnn_target
from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import Compiler, build_program
from backends.qnn.script import concat_script, emulator_runs, inplace_script
from backends.qnn.socs import find_soc
from backends.xnnpack import lower as xnnpack_lower
from backends.xnnpack.script import forward_script
from backends.xnnpack.target import XnnpackTarget
from export import api, llama
from export.checks.program import script_text, verify, worst_stretch
from export.lowering import verify_program
from runtime import bundle
from runtime.engines.pte.text_runner import FORWARD, FORWARD_FROM
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.attention import Attention
from runtime.model.model import fork
from runtime.records.verification import Verification

QUICK = ["--effort", "none", "--limit", "1", "--max-kl", "99"]


@pytest.fixture(scope="module")
def long_checkpoint(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("long"), num_hidden_layers=1, max_position_embeddings=2**15)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """The window is long enough that one token more or less in it stays within the tolerance."""
    shape = tiny.WINDOWED | {"sliding_window": 100}
    return tiny.write_checkpoint(tmp_path_factory.mktemp("windowed"), "gemma3_text", **shape)


@pytest.fixture(scope="module")
def windowed_for_cpu(windowed):
    return tiny.quantized(windowed, 256, quantization_mode="8da4w")


@pytest.fixture(scope="module")
def compiler():
    with Compiler() as process:
        yield process


def stick_xnnpack_rope(monkeypatch, first, methods=(FORWARD, FORWARD_FROM)):
    number = xnnpack_lower.ChunkWriter.number

    def stuck(writer, *arguments):
        constant = writer.method.constant
        if writer.method.name in methods:  # the one constant of four axes is the list of positions
            writer.method.constant = lambda data: constant(data.clip(max=first) if data.ndim == 4 else data)
        number(writer, *arguments)
        writer.method.constant = constant

    monkeypatch.setattr(xnnpack_lower.ChunkWriter, "number", stuck)


def verified_on_cpu(model, folder, built=None):
    program = XnnpackTarget().lower(built or model, folder, True)
    return verify_program(model, XnnpackTarget(), folder, program, None)


def with_window(model, window):
    decoder = fork(model.decoder)
    decoder.config = replace(decoder.config, window=window)
    for attention in decoder.mixers(Attention):
        attention.config = replace(attention.config, window=attention.config.window and window)
    return replace(model, decoder=decoder)


@pytest.mark.parametrize(
    ("first", "flags"),
    [(262, ["--max_seq_len", 384]), (24, ["--max_seq_len", 64, "--kv-cache", "inplace"])],
    ids=["concat", "in place"],
)
def test_rope_that_sticks_on_qnn_fails_the_export(long_checkpoint, command, tmp_path, monkeypatch, first, flags):
    def stuck(*arguments, **options):
        program = build_program(*arguments, **options)
        for op in (op for graph in program.graphs.values() for op in graph.ops):
            table = op.inputs[0]
            if op.kind == "Gather" and table.name.startswith("positions."):
                table.data = table.data.copy()
                table.data[first:] = table.data[first]
        return program

    monkeypatch.setattr(qnn_target, "build_program", stuck)
    monkeypatch.setattr(qnn_target.QnnTarget, "locate", lambda *_: None)  # it compiles again, and has its own test
    arguments = "--model", long_checkpoint, "-o", tmp_path / "out", *QUICK, *flags
    status, out, errors = command(llama, *arguments)
    assert status == 1 and "does not match the eager model" in out + errors
    assert "first prefill chunk, where" not in out + errors and "context's start, where" not in out + errors


def test_rope_that_sticks_on_xnnpack_fails_the_export(long_checkpoint, command, tmp_path, monkeypatch):
    stick_xnnpack_rope(monkeypatch, 348)
    arguments = "--model", long_checkpoint, "-o", tmp_path / "out", "-X", "--max_seq_len", 512, *QUICK
    status, out, errors = command(llama, *arguments)
    assert status == 1 and "at the context's end, where 0.02 is allowed" in out + errors


@pytest.mark.parametrize("method", [FORWARD, FORWARD_FROM])
def test_a_fault_in_the_last_positions_of_one_method_is_caught(long_checkpoint, tmp_path, monkeypatch, method):
    model = tiny.quantized(long_checkpoint, 256, quantization_mode="8da4w")
    stick_xnnpack_rope(monkeypatch, 244, [method])
    failed = verified_on_cpu(model, tmp_path).mismatches()
    assert failed and all(part.startswith(f"{method}'s") and "end" in part for part in failed)


def test_a_sound_program_passes_with_nothing_left_out(windowed_for_cpu, tmp_path):
    found = verified_on_cpu(windowed_for_cpu, tmp_path)
    assert (found.failures(), found.gaps(), found.last_position, found.window_edges) == ([], [], 255, [100])


@pytest.mark.parametrize(("window", "fault"), [(99, "does not see position 156"), (101, "sees further back than 156")])
def test_a_window_that_is_off_by_one_is_caught_on_xnnpack(windowed_for_cpu, tmp_path, window, fault):
    found = verified_on_cpu(windowed_for_cpu, tmp_path, with_window(windowed_for_cpu, window))
    assert f"position 255 {fault}" in found.failures()[-1]


@pytest.mark.parametrize(
    ("chunk", "window", "fault"),
    [(1, 101, "sees further back than 28"), (16, 99, "does not see position 28")],
    ids=["in place", "concat"],
)
def test_a_window_that_is_off_by_one_is_caught_on_qnn(windowed, compiler, tmp_path, chunk, window, fault):
    model = tiny.quantized(windowed, 128)
    compiler.compile(build_program(with_window(model, window), chunk), "SM8650", tmp_path / "test.pte")
    with QnnEngine(tmp_path / "test.pte") as engine:
        runs = emulator_runs(model.decoder, engine)
        found = verify(model, runs, script_text(model.tokenizer, 128, runs[0].calls), "test.pte")
    assert found.mismatches() == [] and f"position 127 {fault}" in found.failures()[0]


def test_a_damaged_xnnpack_file_is_a_failure_and_not_an_error(windowed_for_cpu, tmp_path):
    program, path = XnnpackTarget().lower(windowed_for_cpu, tmp_path, True), tmp_path / "model.pte"
    path.write_bytes(path.read_bytes()[:1000])
    written_so = replace(program, file_sha256=bundle.sha256(path))
    for known, cause in ((program, "changed after it was compiled"), (written_so, "could not be run")):
        assert cause in verify_program(windowed_for_cpu, XnnpackTarget(), tmp_path, known, None).failures()[0]


def test_a_few_bad_tokens_are_not_averaged_away():
    assert worst_stretch([0.0] * 124 + [0.4] * 4) == pytest.approx(0.05)


def test_the_calls_do_not_grow_with_the_context_and_the_text_does_not_repeat(long_checkpoint):
    short, long = (api.load(long_checkpoint, context) for context in (1024, 2**15))
    for script in (lambda decoder: concat_script(decoder, 128), inplace_script, forward_script):
        assert len(script(short.decoder)) == len(script(long.decoder))
        assert max(call.end for call in script(long.decoder)) == 2**15
    text = script_text(long.tokenizer, 2**15, concat_script(long.decoder, 128))
    assert len(text) == 2**15 + 1 and len({tuple(text[at : at + 64]) for at in range(2**15 - 64)}) == 2**15 - 64


def test_eager_mode_reads_a_long_text_in_pieces_of_bounded_size(long_checkpoint, monkeypatch):
    monkeypatch.setattr("runtime.engines.pytorch.eager.SCORES", 4 * 256 * 10)
    decoder, tokens = api.load(long_checkpoint, 256).decoder, tiny.random_tokens(256)
    pieces = [states for _, states in EagerEngine(decoder).hidden_states(tokens.tolist())]
    assert max(map(len, pieces)) == 10
    torch.testing.assert_close(torch.cat(pieces), decoder.hidden(tokens[None])[0], atol=1e-4, rtol=0)


def test_what_an_older_bundle_did_not_look_at_is_a_gap():
    on_cpu, on_emulator = (Verification(ran, {"decoding": 0.001}, 1.0, 0.02) for ran in ("model.pte", "emulator.pte"))
    assert on_cpu.failures() == [] and on_cpu.gaps() == ["The program was not run at the end of its context."]
    assert "model.pte was not looked at" in on_emulator.gaps()[1]
    assert "KL nan" in replace(on_cpu, kl={"first": 0.001, "second": float("nan")}).rows()[0][1]


def test_a_prefill_is_never_longer_than_the_window(windowed, command, tmp_path):
    arguments = "--model", windowed, "-o", tmp_path / "out", "--max_seq_len", 256, "--prefill_len", 101
    status, _, errors = command(llama, *arguments)
    assert status == 2 and "sliding window, which is 100" in errors and "Calibration" not in errors
    model = api.load(windowed, 256)
    assert qnn_target.QnnTarget(find_soc("SM8650"), prefill=100).prefill_length(model.decoder) == 100
    assert qnn_target.QnnTarget(find_soc("SM8650")).prefill_length(with_window(model, 12).decoder) == 12
