"""Nothing that was in the output folder, or that the job reads, is ever lost."""

import errno
import itertools
import json
import shutil
from pathlib import Path

import pytest

from export import api, llama, pipeline, publishing
from export.workspace import destination
from runtime import inspect
from runtime.checkpoint.save import save_model

FAST = "-qmode", "int8", "--effort", "none", "--max_seq_len", 16, "--limit", 1


@pytest.fixture
def earlier(bundle, tmp_path):
    return Path(shutil.copytree(bundle[0], tmp_path / "out"))


def listing(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def mounted(earlier, monkeypatch):
    """As the kernel treats a mount point: no rename crosses its edge. A real one would take root."""
    rename = Path.rename

    def within_one_disk(path, target):
        if path == earlier or path.is_relative_to(earlier) != target.is_relative_to(earlier):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", within_one_disk)
    return earlier


def test_an_earlier_bundle_is_replaced_and_a_users_file_never_is(earlier, checkpoint, command):
    arguments = "--model", checkpoint, *FAST, "-o", earlier
    for name in ("notes.txt", "tokenizer.json"):
        (earlier / name).write_text("mine")
        status, _, error = command(llama, *arguments)
        assert status == 2 and name in error and (earlier / name).read_text() == "mine"
        (earlier / name).unlink()
    for litter in (".DS_Store", "quantized/._config.json"):
        (earlier / litter).write_bytes(b"\0")
    assert command(llama, *arguments)[0] == 0
    assert not (earlier / "model.pte").exists() and command(inspect, earlier)[0] == 0


@pytest.mark.parametrize("content", [{"format_version": 1}, {"format_version": 2, "files": {}}, {"name": "app"}])
def test_another_tools_manifest_is_kept(checkpoint, tmp_path, command, content):
    (tmp_path / "manifest.json").write_text(json.dumps(content))
    status, _, error = command(llama, "--model", checkpoint, *FAST, "-o", tmp_path)
    assert status == 2 and "manifest.json" in error and json.loads((tmp_path / "manifest.json").read_text()) == content


def test_an_input_is_never_replaced(earlier, tmp_path, command):
    before, model = listing(earlier), api.load(earlier / "quantized")
    (tmp_path / "link").symlink_to(earlier)
    for source in (earlier, earlier / "quantized", tmp_path / "link" / "quantized"):
        status, _, error = command(llama, "--model", source, "--eval-only", "-o", earlier)
        assert status == 2 and "is an input" in error
    with pytest.raises(api.Refusal, match="is an input"):
        api.lower(model, earlier)
    with pytest.raises(api.Refusal, match="new or empty"):
        api.save(model, earlier)
    assert listing(earlier) == before


def test_a_full_disk_at_a_mount_point_leaves_the_earlier_bundle(mounted, checkpoint, command, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    arguments = "--model", checkpoint, *FAST, "-o", mounted
    with monkeypatch.context() as patch:
        patch.setattr(publishing, "write_json", full)
        assert command(llama, *arguments)[0] == 2
    assert command(inspect, mounted)[0] == 0 and (mounted / "model.pte").exists()
    assert command(llama, *arguments, "--max-kl", 0)[0] == 1 and (mounted / "model.pte").exists()
    assert command(llama, "--model", mounted / "unfinished", "--limit", 1, "--max-kl", 1, "-o", mounted)[0] == 0
    assert command(inspect, mounted)[0] == 0 and not (mounted / "model.pte").exists()
    assert list(mounted.parent.iterdir()) == [mounted] and not list(mounted.glob(".*"))


def test_a_stop_at_any_rename_is_mended_by_the_next_run(bundle, tmp_path, monkeypatch):
    rename = Path.rename
    for allowed in itertools.count(1):
        folder, shop = Path(shutil.copytree(bundle[0], tmp_path / f"out{allowed}")), tmp_path / f"shop{allowed}"
        (staged := shop / "new").mkdir(parents=True)
        new = {Path("manifest.json"): b"{}", Path("model.pte"): b"new"}
        for name, content in new.items():
            (staged / name).write_bytes(content)
        calls = itertools.count()

        def stopping(path, target, calls=calls, allowed=allowed):
            if next(calls) == allowed:
                raise KeyboardInterrupt
            return rename(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", stopping)
            try:
                destination.publish(staged, folder, shop)
                break
            except KeyboardInterrupt:
                pass
        assert not (folder / "manifest.json").exists() or listing(folder) == listing(bundle[0])
        assert destination.was_publishing(shop)
        destination.finish_publishing(folder, shop)
        assert listing(folder) == new
    assert allowed > 8 and listing(folder) == new


def test_a_file_that_appears_during_the_run_survives(tmp_path):
    folder = tmp_path / "out"
    with destination.staging(folder) as staged:
        (staged / "new").touch()
        folder.mkdir()
        (folder / "mine").touch()
        assert destination.publish(staged, folder, staged.parent) == tmp_path / "out-2"
    assert (folder / "mine").exists() and (tmp_path / "out-2" / "new").exists()


def test_an_export_that_had_to_go_elsewhere_does_not_exit_0(checkpoint, tmp_path, command, monkeypatch):
    def save_while_the_user_writes(*arguments):
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "notes.txt").write_text("mine")
        save_model(*arguments)

    monkeypatch.setattr(pipeline, "save_model", save_while_the_user_writes)
    status, _, errors = command(llama, "--model", checkpoint, *FAST, "--json", "-o", tmp_path / "out")
    assert status == 2 and "out-2" in errors and (tmp_path / "out-2" / "manifest.json").exists()
