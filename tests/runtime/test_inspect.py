import json
import shutil
from pathlib import Path

import pytest

from runtime import inspect


def test_it_lists_the_methods_and_what_the_phone_needs(bundle, command):
    status, out, _ = command(inspect, bundle[0])
    assert status == 0
    for fact in ("kv_forward", "prefill_forward", "1 x QnnBackend", "SM8650", "QNN runtime 2.53", "ExecuTorch 1.5.1"):
        assert fact in out
    facts = json.loads(command(inspect, bundle[0], "--json")[1])
    decode, size = facts["methods"][0], facts["files"]["model.pte"]["bytes"]
    assert decode["inputs"][:2] == ["int [1, 1]", "uint16 [1, 1, 1, 160]"] and decode["operators"] == []
    size -= facts["files"]["quantized/drafts.npy"]["bytes"]  # the program holds that table too
    assert 0.9 * size < decode["partition_bytes"] < size


def test_a_changed_file_fails_and_is_named(bundle, command, tmp_path):
    folder = Path(shutil.copytree(bundle[0], tmp_path / "copy"))
    (folder / "model.pte").write_bytes((folder / "model.pte").read_bytes()[:-1] + b"?")
    (folder / "tokenizer.json").unlink()
    status, out, error = command(inspect, folder)
    assert status == 1 and "model.pte, tokenizer.json" in error and out.count("MISSING OR CHANGED") == 2


@pytest.mark.parametrize("name", ["format-1", "format-1-xnnpack"])
def test_the_first_format_is_read_and_what_it_lacks_is_unknown(command, name):
    status, out, _ = command(inspect, Path(__file__).parents[1] / "fixtures" / name)
    assert status == 0 and "forward" in out and "hash is unknown" in out and "unverified" in out


def test_a_failure_of_the_first_format_still_fails(command, tmp_path):
    folder = Path(shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1", tmp_path / "copy"))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["verification"]["kl"]["decoding"] = 0.4
    (folder / "manifest.json").write_text(json.dumps(manifest))
    status, out, error = command(inspect, folder)
    assert status == 1 and "failed" in out and "KL 0.4000 in decoding" in error


@pytest.mark.parametrize("key", ["files", "solved", "context"])
def test_a_manifest_that_lacks_a_key_is_refused_by_name(bundle, command, tmp_path, key):
    (tmp_path / "manifest.json").write_text(json.dumps({name: x for name, x in bundle[1].items() if name != key}))
    status, _, error = command(inspect, tmp_path)
    assert status == 2 and key in error


def test_another_folder_is_refused(checkpoint, command):
    status, _, error = command(inspect, checkpoint)
    assert status == 2 and "not a bundle" in error
