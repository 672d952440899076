import json
import shutil
from pathlib import Path

from runtime import inspect


def test_it_lists_the_methods_and_what_the_phone_needs(bundle, command):
    status, out, _ = command(inspect, bundle[0])
    assert status == 0
    for fact in ("kv_forward", "prefill_forward", "1 x QnnBackend", "SM8650", "QNN runtime 2.53", "ExecuTorch 1.5.1"):
        assert fact in out
    facts = json.loads(command(inspect, bundle[0], "--json")[1])
    decode, size = facts["methods"][0], facts["files"]["model.pte"]["bytes"]
    assert decode["inputs"][:2] == ["int [1, 1]", "uint16 [1, 1, 1, 160]"] and decode["operators"] == []
    assert 0.9 * size < decode["partition_bytes"] < size


def test_a_changed_file_fails_and_is_named(bundle, command, tmp_path):
    folder = Path(shutil.copytree(bundle[0], tmp_path / "copy"))
    (folder / "model.pte").write_bytes((folder / "model.pte").read_bytes()[:-1] + b"?")
    (folder / "tokenizer.json").unlink()
    status, out, error = command(inspect, folder)
    assert status == 1 and "model.pte, tokenizer.json" in error and out.count("MISSING OR CHANGED") == 2


def test_the_first_format_is_read(command):
    (manifest,) = (Path(__file__).parents[1] / "fixtures" / "format-1").rglob("manifest.json")
    status, out, _ = command(inspect, manifest.parent)
    assert status == 0 and "kv_forward" in out


def test_another_folder_is_refused(checkpoint, command):
    status, _, error = command(inspect, checkpoint)
    assert status == 2 and "not a bundle" in error
