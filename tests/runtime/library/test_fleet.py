"""One export for several chips, and the library's choice among its programs."""

import json
import shutil
import subprocess

import pytest

import native
import tiny
from export import llama, pipeline
from runtime import bundle, generate, inspect

FLAGS = "--effort", "none", "--max_seq_len", 64, "--prefill_len", 16, "--limit", 1, "--kv-bits", 8
CHIPS = "cpu, 8 Gen 1,SM8650,SM8475"  # the 8 Gen 1 is the SM8450, which has the hardware of the SM8475


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("float"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    """The folder, and the stages of a run that was interrupted at its second program and of the one that went on."""
    folder, stages = tmp_path_factory.mktemp("fleet") / "out", []
    arguments = [str(word) for word in ("--model", source, *FLAGS, "--max-kl", 9, "--soc_model", CHIPS, "-o", folder)]

    def noting(name):
        real = getattr(pipeline, name)

        def stage(*given):
            stages.append(name)
            if stages == ["quantize", "compile_program", "compile_program"]:
                raise KeyboardInterrupt
            return real(*given)

        return stage

    with pytest.MonkeyPatch.context() as patch:
        for name in ("quantize", "compile_program"):
            patch.setattr(pipeline, name, noting(name))
        assert llama.main(arguments) == 130 and not folder.exists()
        assert llama.main(arguments) == 0
    return folder, stages


def test_the_npus_share_one_solve_and_one_check_and_a_stopped_run_goes_on(made):
    folder, stages = made
    assert stages == ["quantize", *["compile_program"] * 3, "quantize", "compile_program"]
    listed = json.loads((folder / "fleet.json").read_text())
    assert listed["targets"] == {"SM8650": ["SM8650"], "SM8450": ["SM8450", "SM8475"], "cpu": ["cpu"]}
    assert listed["verdict"]["status"] == "verified" and [path.name for path in folder.parent.iterdir()] == ["out"]
    first, second, cpu = (bundle.read_manifest(folder / name) for name in listed["targets"])
    assert first.check == second.check and "Eager check" not in second.seconds
    assert (first.target.htp, second.target.htp, cpu.solved.mode) == (75, 69, "8da4w-hqq")
    page = (folder / "report.html").read_text()
    assert page.count("<h3>For SM8650, SM8450, SM8475</h3>") == page.count("<h3>For cpu</h3>") > 0


def test_ship_has_only_what_apps_download_and_its_index_is_true(made):
    ship = made[0] / "ship"
    texts = {"halfbyte.json", "tokenizer.json", "generation_config.json", "chat_template.jinja"}
    assert {path.name for path in ship.iterdir()} == {"SM8650.pte", "SM8450.pte", "cpu.pte", *texts}
    programs = json.loads((ship / "halfbyte.json").read_text())["programs"]
    assert [program["soc"] for program in programs] == ["SM8650", "SM8450", "SM8475", None]
    for program in programs:
        verified = bundle.read_manifest(made[0] / program["file"]["name"].removesuffix(".pte")).verification.sha256
        assert program["file"]["sha256"] == bundle.sha256(ship / program["file"]["name"]) == verified["model.pte"]
        assert ("qnn" in program["runtime"]) == bool(program["soc"])


def test_the_library_picks_by_the_index_and_falls_back_on_the_cpu(made, runner, tmp_path):
    shutil.copy(made[0] / "ship" / "halfbyte.json", tmp_path)
    for soc, name in {"SM8650-AB": "SM8650.pte", "SM8475": "SM8450.pte", "SM8550": "cpu.pte", "": "cpu.pte"}.items():
        assert subprocess.check_output([runner, tmp_path, "--choose", "--soc_model", soc], text=True) == f"{name}\n"
    turns = native.native_chat([runner], made[0] / "ship", ["Hi"], "--soc_model", "MT6989", "--max_new_tokens", 9)
    native.assert_same(turns, native.python_chat(made[0] / "cpu", ["Hi"], 9))


def test_a_fleet_is_inspected_and_is_not_taken_for_a_model_or_replaced_once_changed(made, source, command, tmp_path):
    folder = shutil.copytree(made[0], tmp_path / "copy")
    assert command(inspect, folder)[0] == 0
    assert f"Give {folder / 'SM8650'} or" in command(generate, folder, "--prompt", "a")[2]
    (folder / "ship" / "cpu.pte").write_bytes(b"mine")
    status, table, _ = command(inspect, folder)
    assert status == 1 and "ship/cpu.pte: not as exported" in table
    status, _, error = command(llama, "--model", source, "--soc_model", CHIPS, "-o", folder)
    assert status == 2 and "ship/cpu.pte, which this tool did not write" in error


def test_a_failed_check_ships_nothing_and_keeps_the_checkpoint(source, command, tmp_path):
    status, _, error = command(
        llama, "--model", source, *FLAGS, "--max-kl", 0, "--soc_model", CHIPS, "-o", tmp_path / "a"
    )
    kept = tmp_path / "a-unfinished"
    assert status == 1 and f"kept in {kept}" in error and list(tmp_path.iterdir()) == [kept]
    assert (kept / "SM8650" / "quantized").is_dir() and not list(kept.rglob("*.pte"))
    assert "Do not ship this" in (kept / "report.html").read_text() and command(inspect, kept)[0] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--soc_model", "SM8650,SM9999"], "Unknown SoC 'SM9999'"),
        (["--soc_model", "SM8650,"], "empty name"),
        (["--soc_model", "SM8650,SM8350", "-G", 32], "SM8350"),
        (["--soc_model", "SM8650,cpu", "-qmode", "8da4w"], "Several chips take"),
        (["--soc_model", "cpu", "-qmode", "16a4w"], "use 8da4w"),
    ],
)
def test_what_one_chip_cannot_do_is_refused_before_any_is_solved(source, command, tmp_path, flags, cause):
    status, _, error = command(llama, "--model", source, *flags, "-o", tmp_path / "a")
    assert status == 2 and cause in error and "Weights" not in error and not list(tmp_path.iterdir())
