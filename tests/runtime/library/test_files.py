"""A file that cannot work is a status and a sentence, never a crash."""

import json
import random
import shutil

import pytest

import tiny
from export.app.checksum import checksum
from native import SHIPPED


@pytest.fixture
def shipped(chat_bundle, tmp_path):
    for name in SHIPPED:
        shutil.copy(chat_bundle / name, tmp_path)
    return tmp_path


def refusal(process):
    assert (process.returncode, process.stdout) == (2, ""), process.stderr
    return process.stderr.partition("error: ")[2]


@pytest.mark.parametrize("size", [0, 1, 4, 2**20 + 3, 2**21])
def test_the_checksum_is_fletchers(tmp_path, size):
    (tmp_path / "file").write_bytes(data := random.Random(size).randbytes(size))
    total = sum_of_sums = 0
    for start in range(0, size, 4):
        total += int.from_bytes(data[start : start + 4], "little")
        sum_of_sums += total
    assert checksum(tmp_path / "file") == f"{total % 2**64:016x}{sum_of_sums % 2**64:016x}"


@pytest.mark.parametrize("name", SHIPPED)
def test_a_missing_empty_or_cut_file_is_named(run, shipped, name):
    whole = (shipped / name).read_bytes()
    for size in (len(whole) // 2, 0):
        (shipped / name).write_bytes(whole[:size])
        assert name in refusal(run(shipped, "--chat", "--prompt", "Hi"))
    (shipped / name).unlink()
    assert name in refusal(run(shipped, "--chat", "--prompt", "Hi"))


@pytest.mark.parametrize("name", ["model.pte", "tokenizer.json"])
def test_any_wrong_bit_is_found(run, shipped, name):
    whole, rng = (shipped / name).read_bytes(), random.Random(0)
    for place in (0, len(whole) - 1, *rng.sample(range(len(whole)), 6)):
        (shipped / name).write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.randrange(8)]) + whole[place + 1 :])
        assert f"{name} is damaged" in refusal(run(shipped, "--ids", 5))


def test_a_bare_program_that_is_cut_anywhere_is_refused(run, shipped):
    whole = (shipped / "model.pte").read_bytes()
    for size in (0, 7, 100, 5000, len(whole) // 2, len(whole) - 1):
        (shipped / "model.pte").write_bytes(whole[:size])
        assert "Cannot" in refusal(run(shipped / "model.pte", "--ids", 5))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("halfbyte.json", {"format_version": 2}, "newer Halfbyte"),
        ("halfbyte.json", {"programs": [7]}, "damaged"),
        ("halfbyte.json", {"chat": {"ask": 1}}, "damaged"),
        ("generation_config.json", {"do_sample": True, "top_p": 3}, "generation_config.json: top_p must be"),
        ("generation_config.json", {"do_sample": "yes"}, "generation_config.json"),
    ],
)
def test_settings_that_cannot_work_are_named(run, shipped, name, change, cause):
    (shipped / name).write_text(json.dumps(json.loads((shipped / name).read_text()) | change))
    assert cause in refusal(run(shipped, "--chat", "--prompt", "Hi"))


def test_settings_saved_on_windows_are_read(run, shipped):
    expected = tiny.runner_result(run(shipped, "--chat", "--prompt", "Hi"))["tokens"]
    for name in ("halfbyte.json", "generation_config.json"):
        (shipped / name).write_text((shipped / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert tiny.runner_result(run(shipped, "--chat", "--prompt", "Hi"))["tokens"] == expected


def test_another_chip_is_refused_and_a_speed_bin_is_not(run, bundle):
    assert "is for SM8650, and this chip is SM8550" in refusal(run(bundle[0], "--ids", 5, "--soc_model", "SM8550"))
    assert tiny.runner_result(run(bundle[0], "--ids", 5, "--soc_model", "sm8650-ab", "--max_new_tokens", 1))["tokens"]
