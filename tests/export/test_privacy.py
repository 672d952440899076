"""A bundle may be published, so it holds nothing of the machine or of the user's data."""

import json
import os
import subprocess
import sys

import pytest

import tiny
from export import api, llama
from runtime.system.privacy import without_folders


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("flags", ["-X --save-format fake", "-X --max-kl 0"])
def test_no_file_holds_a_path_a_prompt_or_a_token(tmp_path, command, flags):
    home = tmp_path / "SECRET home"
    source = tiny.write_checkpoint(home / "model\x1b[31m", num_hidden_layers=1)
    edit_json(source / "config.json", _name_or_path=str(home), trainer={"data": [str(home)]}, mix={str(home): 1.0})
    edit_json(source / "tokenizer_config.json", token="hf_SECRET", name_or_path=str(home))
    (home / "text.txt").write_text("Some text to check on, and to calibrate on.")
    data = "--text", home / "text.txt", "--calibration_data", home / "text.txt", "--calibration_prompt", "SECRET words"
    fast = "--effort", "quick", "--calibration_samples", 8, "--max_seq_len", 32, "--max-kl", 9
    _, out, errors = command(llama, "--model", source, "-o", tmp_path / "public" / "out", *data, *fast, *flags.split())
    files = [path for path in (tmp_path / "public").rglob("*") if path.is_file()]
    assert len(files) > 8 and "\x1b" not in out + errors and "model\\x1b[31m" in out
    for path in files:
        assert b"SECRET" not in path.read_bytes() and str(tmp_path).encode() not in path.read_bytes(), path


def test_a_source_that_is_gone_is_still_known_by_its_last_name_alone(tmp_path):
    model = api.load(tiny.write_checkpoint(tmp_path / "SECRET" / "model", num_hidden_layers=1), 16)
    (tmp_path / "SECRET").rename(tmp_path / "moved")
    recipe = api.Recipe(quantization_mode="int8", effort="none", limit=1)
    assert "SECRET" not in json.dumps(api.lower(api.quantize(model, recipe), tmp_path / "out", recipe))


def test_a_librarys_message_loses_its_folders():
    message = "Cannot open '/home/ann/My Models/a.pte' or C:\\Users\\ann\\b.pte: 1/2 of org/model."
    assert without_folders(message) == "Cannot open 'a.pte' or b.pte: 1/2 of org/model."


def test_a_terminal_that_lacks_a_character_still_gets_the_rest(tmp_path):
    code = "from runtime.cli.terminal import Parser, run; exit(run(Parser('', ''), lambda _: print('\\u5b89 é'), []))"
    run = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert (run.returncode, run.stdout.decode("cp1252").strip()) == (0, "\\u5b89 é")
