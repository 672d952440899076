"""A quantized checkpoint is lowered again as what it is, and its verdict says no more than was shown."""

import json
import re
import shutil
from pathlib import Path

import pytest

import tiny
from export import api, llama
from runtime import inspect
from runtime.model.activations import are_rounded

FAST = "--effort", "quick", "--calibration_samples", 8, "--max_seq_len", 48, "--limit", 2
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def export(command, tmp_path):
    """Exports to a folder in `tmp_path`. Gives the status, the manifest if there is one, and stderr."""

    def run(model, out, *flags):
        status, printed, errors = command(llama, "--model", tmp_path / model, "-o", tmp_path / out, "--json", *flags)
        return status, printed and json.loads(printed.splitlines()[-1]), errors

    return run


@pytest.fixture
def source(tmp_path):
    return tiny.write_checkpoint(tmp_path / "float", num_hidden_layers=1)


def reasons(manifest):
    return " ".join(manifest["verdict"]["reasons"])


def test_a_failed_check_still_gates_when_the_float_model_is_gone(source, export, command, tmp_path):
    status, failed, _ = export("float", "out", "-X", *FAST, "--max-kl", 0.001)
    assert status == 1 and failed["verdict"]["status"] == "failed"
    assert failed == json.loads((tmp_path / "out-unfinished" / "manifest.json").read_text())
    status, out, _ = command(inspect, tmp_path / "out-unfinished")
    assert status == 1 and re.search("Verdict +failed", out)

    source.rename(tmp_path / "moved")
    kl = failed["check"]["text"]["kl"]
    for context in (48, 96):  # the stored check covers the first, and is only a warning sign for the second
        status, again, _ = export("out-unfinished/quantized", "again", "--max-kl", kl / 2, "--max_seq_len", context)
        assert status == 1 and f"{kl:.3f}" in reasons(again) and not (tmp_path / "again").exists()
    assert export("out-unfinished/quantized", "again")[0] == 1  # the limit that it failed stands, unless one is given
    status, accepted, _ = export("out-unfinished/quantized", "accepted", "--max-kl", 1)
    assert status == 0 and accepted["verdict"]["status"] == "verified" and accepted["check"] == failed["check"]


def test_a_failure_on_the_users_text_is_not_undone_by_a_pass_on_another(source, export, tmp_path):
    (tmp_path / "mine.txt").write_text("zq~" * 40)
    _, first, _ = export("float", "out", "-qmode", "int4", *FAST, "--text", tmp_path / "mine.txt", "--max-kl", 9)
    record = json.loads((path := tmp_path / "out/quantized/activation_ranges.json").read_text())
    assert record["history"]["checks"] == [first["check"]]
    record["history"]["checks"][0]["text"]["kl"] = 0.9
    path.write_text(json.dumps(record))
    status, again, errors = export("out/quantized", "again", "--max-kl", 0.5, "--limit", 1)
    assert status == 1 and again["check"]["text"]["kl"] < 0.5 and "0.900 on mine.txt" in reasons(again)
    assert "--calibration_data with other text like mine.txt" in errors


def test_a_failure_is_not_undone_by_a_look_at_less_of_the_text(source, export, tmp_path):
    (tmp_path / "mine.txt").write_text("zq~" * 40)
    text = "--text", tmp_path / "mine.txt", "--eval-only"
    export("float", "out", "-qmode", "int8", "-G", 32, "--effort", "none", "--max_seq_len", 32, *text)
    record = json.loads((path := tmp_path / "out/quantized/activation_ranges.json").read_text())
    record["history"]["checks"][0] |= {"model_digest": "with other ranges"}
    record["history"]["checks"][0]["text"]["kl"] = 0.9
    path.write_text(json.dumps(record))
    assert export("out/quantized", "less", *text, "--limit", 1)[0] == 1
    assert export("out/quantized", "all", *text, "--max_seq_len", 24)[0] == 0


def test_a_stored_check_of_part_of_a_text_does_not_stand_for_all_of_it(source, export, tmp_path):
    (tmp_path / "mine.txt").write_text("zq~" * 40)
    text = "--text", tmp_path / "mine.txt"
    export("float", "out", "-qmode", "int8", "--effort", "none", "--max_seq_len", 32, *text, "--limit", 1)
    shutil.rmtree(source)
    assert export("out/quantized", "part", *text, "--limit", 1)[1]["check"]["against"] == "float"
    assert export("out/quantized", "all", *text)[1]["check"]["against"] == "unrounded"


def test_a_checkpoint_with_another_tokenizer_has_no_float_model(source, export, tmp_path):
    export("float", "out", "-qmode", "int8", "--effort", "none", "--max_seq_len", 32, "--limit", 1)
    tokenizer = json.loads((path := tmp_path / "out/quantized/tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    assert export("out/quantized", "again", "--limit", 1)[1]["check"]["against"] == "unrounded"
    status, _, errors = export("out/quantized", "refused", "--reference", source)
    assert status == 2 and "another vocabulary" in errors


def test_the_float_model_is_still_found_when_a_copy_of_it_is_gone(source, export, tmp_path):
    export("float", "fake", "-qmode", "int8", "--effort", "none", "--max_seq_len", 32, "--save-format", "fake")
    export("fake/quantized", "out", "--limit", 1)
    shutil.rmtree(tmp_path / "fake")
    assert export("out/quantized", "longer", "--max_seq_len", 40, "--limit", 1)[1]["check"]["against"] == "float"


def test_other_data_or_a_default_is_no_repeat_of_what_the_weights_were_solved_with(source, export, tmp_path):
    for month in ("jan", "feb"):
        (tmp_path / month).mkdir()
        (tmp_path / month / "train.txt").write_text(f"It was {month}. " * 40)
    flags = "--max-kl", 1, "--limit", 1
    export("float", "out", "-qmode", "int4", *FAST, *flags, "--calibration_data", tmp_path / "jan/train.txt")
    assert export("out", "same", *flags, "--calibration_data", tmp_path / "jan/train.txt")[0] == 0
    assert export("out", "plain", *flags)[1]["recipe"]["calibration_data"] == "train.txt"
    for other in [("--calibration_data", tmp_path / "feb/train.txt"), ("--effort", "standard")]:
        status, _, errors = export("out", "refused", *other)
        assert status == 2 and f"{other[0]} would do nothing" in errors


def test_the_source_is_known_by_its_weights(source, export, tmp_path):
    _, first, _ = export("float", "out", "-qmode", "8da8w", *FAST)
    shutil.copytree(source, tmp_path / "kept")
    tiny.write_checkpoint(source, seed=1, num_hidden_layers=1)  # a newer fine-tune, in the same place
    longer = "--max_seq_len", 64, "--limit", 1

    status, manifest, _ = export("out/quantized", "unproved", *longer)
    assert status == 0 and manifest["verdict"]["status"] == "unverified" and "--reference" in reasons(manifest)
    status, _, errors = export("out/quantized", "refused", "--reference", source)
    assert status == 2 and "other weights" in errors
    status, manifest, _ = export("out/quantized", "proved", *longer, "--reference", tmp_path / "kept")
    assert status == 0 and manifest["verdict"] == {"status": "verified", "reasons": []}
    assert manifest["solved"]["origin"] == first["solved"]["origin"] and manifest["check"]["context"] == 64


def test_a_check_is_repeated_only_if_it_would_differ(source, export):
    _, first, _ = export("float", "out", "-qmode", "int8", *FAST)
    _, same, errors = export("out/quantized", "same", "--limit", 2)
    assert same["check"] == first["check"] and "Eager check" not in errors
    _, longer, errors = export("out/quantized", "longer", "--limit", 3)
    assert longer["check"]["text"]["tokens"] > first["check"]["text"]["tokens"] and "Eager check" in errors


def test_a_stored_check_does_not_cover_a_changed_checkpoint(source, export, tmp_path):
    export("float", "out", "-qmode", "int8", *FAST)
    shutil.rmtree(source)
    assert export("out/quantized", "same")[1]["check"]["against"] == "float"
    edited = Path(shutil.copytree(tmp_path / "out/quantized", tmp_path / "edited"))
    (edited / "chat_template.jinja").write_text("Say: {{ messages[-1].content }}")
    assert export("edited", "other-template")[1]["check"]["against"] == "unrounded"
    config = tmp_path / "out/quantized/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    assert export("out/quantized", "changed")[1]["check"]["against"] == "unrounded"


def test_another_tools_checkpoint_is_not_its_own_float_model(export, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "llmcompressor-channels", tmp_path / "theirs"))
    (folder / "expected.safetensors").unlink()
    tiny.byte_tokenizer().save_pretrained(folder)
    status, manifest, _ = export("theirs", "out", "-qmode", "int4", "--max_seq_len", 32, "--limit", 1)
    assert status == 0 and "another tool had quantized" in reasons(manifest)


@pytest.mark.parametrize("mode", ["8da4w-gptq", "int8-rtn"])
def test_a_checkpoint_keeps_its_scheme_and_its_context(source, export, tmp_path, mode):
    _, first, _ = export("float", "out", "-qmode", mode, *FAST, "--seed", 3, "--max-kl", 1, "--eval-only")
    status, again, errors = export("out", "again", "--max-kl", 1, "--limit", 1, "--eval-only")
    assert status == 0 and "Weights" not in errors
    assert (again["context"], again["solved"]["mode"], again["recipe"]["seed"]) == (48, mode, 3)
    assert again["files"]["quantized/model.safetensors"] == first["files"]["quantized/model.safetensors"]
    assert "soc_model" not in again["recipe"]


@pytest.mark.parametrize(("name", "scheme"), [("format-1", "16a4w"), ("format-1-xnnpack", "8da4w")])
def test_a_checkpoint_of_the_first_format_keeps_them_too_and_is_not_green(export, name, scheme):
    status, manifest, errors = export(FIXTURES / name / "quantized", "out", "--limit", 1, "--eval-only")
    assert status == 0 and "Weights" not in errors and "float model was not found" in reasons(manifest)
    assert (manifest["solved"]["scheme"], manifest["context"]) == (scheme, 32)


@pytest.mark.parametrize("name", ["format-2", "format-2-xnnpack", "format-3", "format-3-xnnpack"])
def test_a_stored_bundle_is_still_verified_and_its_check_still_covers_it(export, command, name):
    """Its float model is nowhere, so this fails if a later release changes what the stored hashes cover."""
    stored = json.loads((FIXTURES / name / "manifest.json").read_text())
    assert json.loads(command(inspect, FIXTURES / name, "--json")[1])["verdict"]["status"] == "verified"
    status, manifest, _ = export(FIXTURES / name, "out", "--eval-only")
    assert status == 0 and manifest["check"] == stored["check"] and manifest["check"]["against"] == "float"


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-xnnpack"])
def test_a_stored_checkpoint_keeps_its_grids_and_the_heads_bands(name):
    head = api.load(FIXTURES / name).decoder.lm_head.quantized
    down = api.load(FIXTURES / name).decoder.layers[0].mlp.down_proj.quantized
    assert (down.grid.lpbq, down.grid.bfloat) == (("xnnpack" not in name), ("xnnpack" in name))
    assert len(head.narrow_bands) == {"format-1": 0, "format-2": 3, "format-2-xnnpack": 7}[name]


@pytest.mark.parametrize(
    "flags", ["-qmode 16a4w-autoround", "--seed 7", "-qmode 16a8w", "--damping 0.5", "--calibration_samples 3"]
)
def test_an_option_for_weights_that_are_already_solved_is_refused(bundle, export, flags):
    status, _, errors = export(bundle[0] / "quantized", "out", *flags.split())
    assert status == 2 and "already solved" in errors and flags.split()[0] in errors


def test_the_api_opens_a_source_as_the_commands_do(bundle, tmp_path):
    with pytest.raises(api.Refusal, match="made for a context of 160"):
        api.load(bundle[0] / "quantized", 200)
    model = api.load(bundle[0])
    longer = api.quantize(model, api.Recipe(max_seq_len=200))
    assert are_rounded(longer.decoder) and (model.decoder.context, longer.decoder.context) == (160, 200)


@pytest.mark.parametrize("scheme", ["8da8w", "16a8w", "int4", "8da4w"])
def test_each_remedy_for_a_failed_check_is_accepted(source, export, scheme):
    base = "-qmode", scheme, "--effort", "none", "--max_seq_len", 16, "--limit", 1, "--eval-only"
    status, _, errors = export("float", "out", *base, "--max-kl", 0)
    advice = re.search("Export the float model with (.*); or", errors)[1].split(", ")
    assert status == 1 and advice
    for remedy in advice:
        llama.recipe_from(llama.parser().parse([*map(str, base), *remedy.replace("-kl X", "-kl 0.1").split()]))


def test_an_unreachable_target_keeps_the_nearest_model(source, export, tmp_path):
    status, manifest, _ = export("float", "out", "-qmode", "16a4w", *FAST, "--target-kl", 1e-4, "--kv-bits", 8)
    assert status == 1 and "out of reach" in reasons(manifest)
    assert export("out-unfinished/quantized", "asked", "--target-kl", 1e-4, "--limit", 1, "--eval-only")[0] == 1
    status, again, errors = export("out-unfinished/quantized", "out", "--limit", 1, "--eval-only")
    assert again["recipe"]["target_kl"] is None
    assert status == 0 and "Weights" not in errors and again["solved"]["grids"] == {"8-bit per-channel": 7}
