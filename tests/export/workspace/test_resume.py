"""An export that stops goes on where it was, and gives what it would have given."""

import multiprocessing
import os
import resource
import shutil
import signal
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from backends.qnn.lower import Compiler
from export import budget, llama, lowering
from export.pipeline import export
from export.recipe.options import Recipe
from export.workspace.steps import Work, workshop
from runtime.bundle import read_manifest
from runtime.checkpoint.load import load_model
from runtime.system.errors import HalfbyteError, Refusal

SMALL = {"max_seq_len": 32, "calibration_samples": 16, "limit": 2, "max_kl": 2}
FLAGS = "--max_seq_len", 32, "--calibration_samples", 16, "--limit", 2, "--max_kl", 2


def in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


def assert_same(folder, other):
    ours, theirs = (read_manifest(path).files["quantized/model.safetensors"] for path in (folder, other))
    assert ours == theirs  # the hash of every code and scale
    models = [load_model(str(path / "quantized"), 32).decoder for path in (folder, other)]
    assert torch.equal(*(decoder(tiny.random_tokens(2, 32)) for decoder in models))


@pytest.fixture(scope="module")
def whole(checkpoint, tmp_path_factory):
    """A run that nothing stopped."""
    recipe = Recipe(model=checkpoint, output_dir=tmp_path_factory.mktemp("whole") / "out", eval_only=True, **SMALL)
    return export(recipe)[0], recipe


@pytest.mark.parametrize("options", [{"effort": "max"}, {"quantization_mode": "8da8w"}], ids=str)
def test_a_kill_in_every_step_changes_nothing(checkpoint, tmp_path, options):
    recipe, log = Recipe(model=checkpoint, output_dir=tmp_path / "out", **SMALL | options), tmp_path / "log"
    # This run lowers too, so that each forked child inherits its traces.
    expected = export(replace(recipe, output_dir=tmp_path / "expected", verify=False))[0]
    log.touch()

    def run():
        def dying(function, name):
            def call(*arguments):
                step, earlier = name(*arguments), log.read_text().split()
                log.write_text(" ".join([*earlier, step]))
                if step not in earlier:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return call

        Work.save = dying(Work.save, lambda _work, name, _value: name)
        lowering.verify = dying(lowering.verify, lambda *_: "verified")
        export(recipe)

    while (status := in_child(run)) == -signal.SIGKILL:
        assert not recipe.output_dir.exists()
    steps = Counter(log.read_text().split())
    assert status == 0 and {"calibration", "block-1", "activations", "text", "compiled", "verified"} <= set(steps)
    assert steps["calibration"] == steps["head"] == steps["compiled"] == 2 and steps["block-0"] <= 3  # none is repeated
    assert_same(recipe.output_dir, expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["expected", "log", "out"]


def interrupt_at(monkeypatch, step):
    save = Work.save

    def saving(work, name, value):
        if name == step:
            monkeypatch.setattr(Work, "save", save)
            raise KeyboardInterrupt
        save(work, name, value)

    monkeypatch.setattr(Work, "save", saving)


def test_ctrl_c_says_how_to_go_on(whole, checkpoint, tmp_path, command, monkeypatch):
    interrupt_at(monkeypatch, "block-1")
    arguments = "--model", checkpoint, *FLAGS, "--eval-only", "-o", tmp_path / "out"
    status, _, errors = command(llama, *arguments)
    assert status == 130 and "The same command goes on" in errors
    status, _, errors = command(llama, *arguments)
    assert status == 0 and "Going on from" in errors
    assert_same(tmp_path / "out", whole[0])


@pytest.mark.parametrize("step", ["calibration", "block-0", "streams-2"])
def test_a_step_that_a_power_cut_damaged_is_taken_again(whole, tmp_path, monkeypatch, step):
    recipe = replace(whole[1], output_dir=tmp_path / "out")
    interrupt_at(monkeypatch, "head")
    with pytest.raises(KeyboardInterrupt):
        export(recipe)
    (path,) = tmp_path.rglob(f"{step}.pt")
    data = path.read_bytes()
    path.write_bytes(data[:9000] + bytes(4096) + data[13096:] if step == "streams-2" else b"")
    assert_same(export(recipe)[0], whole[0])


def test_a_write_that_fails_is_a_clear_error_and_loses_no_step(whole, tmp_path):
    recipe = replace(whole[1], output_dir=tmp_path / "out")

    def run():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(OSError, match="too large") as caught:
            export(recipe)
        assert "The same command goes on" in caught.value.__notes__[0]

    assert in_child(run) == 0 and list(tmp_path.rglob("calibration.pt"))
    assert_same(export(recipe)[0], whole[0])


@pytest.mark.parametrize("change", ["weights", "seed", "calibration"])
def test_changed_inputs_reuse_nothing(checkpoint, tmp_path, monkeypatch, change):
    source, data = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "data.txt"
    data.write_text("One text. " * 40)
    recipe = Recipe(model=str(source), output_dir=tmp_path / "out", calibration_data=str(data), eval_only=True, **SMALL)
    interrupt_at(monkeypatch, "activations")
    with pytest.raises(KeyboardInterrupt):
        export(recipe)
    if change == "weights":  # with the same name, size and date
        tensors, stamp = load_file(path := source / "model.safetensors"), path.stat()
        tensors = {name: tensor * (-1 if "0.mlp.up_proj.weight" in name else 1) for name, tensor in tensors.items()}
        save_file(tensors, path, {"format": "pt"})
        os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    data.write_text("Two texts " * 40) if change == "calibration" else None
    recipe = replace(recipe, seed=int(change == "seed"))
    assert_same(export(recipe)[0], export(replace(recipe, output_dir=tmp_path / "fresh"))[0])


def test_a_second_run_on_one_folder_is_refused_and_harms_nothing(whole, tmp_path):
    with workshop(tmp_path / "out") as work:
        work.save("step", 1)
        with pytest.raises(Refusal, match="Another export is writing"):
            export(replace(whole[1], output_dir=tmp_path / "out"))
        assert work.load("step") == 1


def test_a_crash_in_qnn_is_a_clear_error_and_the_checkpoint_survives(whole, tmp_path, monkeypatch):
    compile_ = Compiler.compile

    def crash(compiler, *arguments):
        compiler.child.send_signal(signal.SIGSEGV)
        return compile_(compiler, *arguments)

    monkeypatch.setattr(Compiler, "compile", crash)
    with pytest.raises(HalfbyteError, match=r"QNN library stopped \(Segmentation fault\)"):
        export(replace(whole[1], output_dir=tmp_path / "out", eval_only=False, verify=False))
    assert_same(tmp_path / "out-unfinished", whole[0])


@pytest.mark.parametrize("short", ["memory", "disk"])
def test_what_cannot_fit_is_refused_before_any_work(checkpoint, tmp_path, command, monkeypatch, short):
    samples = 10**10 if short == "disk" else 16
    monkeypatch.setattr(budget, "free_memory", lambda: 1e8 if short == "memory" else 1e30)
    status, _, errors = command(llama, "--model", checkpoint, "--calibration_samples", samples, "-o", tmp_path / "out")
    assert status == 2 and f"GiB of {short}" in errors and not list(tmp_path.iterdir())
