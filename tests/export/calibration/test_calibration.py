import json
import tracemalloc

import pytest

import tiny
from export.calibration.samples import cut_samples, gather, user_documents
from export.recipe.options import Recipe
from export.recipe.settings import CalibrationOptions
from runtime.checkpoint.load import load_model
from runtime.system.errors import Refusal


def options(**given):
    return CalibrationOptions.of(Recipe(**given))


def test_the_model_writes_plain_text_and_chat(checkpoint):
    samples = gather(load_model(checkpoint, 64), options(), [], 16).samples
    assert samples.shape == (16, 64) and (samples[:, 0] == 0).all() and samples.max() < tiny.TOKENS
    assert 0 < (samples[:, 1] == tiny.SPECIAL.index("<|turn|>")).sum() < 16


def test_a_users_text_and_chats_are_calibrated_on(checkpoint, tmp_path):
    records = [{"text": "alpha " * 30}, {"messages": [{"role": "user", "content": "beta"}]}, "gamma\u2028delta"]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    (tmp_path / "data.jsonl").write_bytes(lines.encode("utf-8-sig"))
    model, recipe = load_model(checkpoint, 64), options(calibration_data=str(tmp_path / "data.jsonl"))
    calibration = gather(model, recipe, user_documents(recipe), 12)
    text = model.tokenizer.backend.decode(calibration.samples[:4, 1:].flatten())
    assert all(part in text for part in ("alpha alpha", "<|turn|>user\nbeta<|done|>", "gamma\u2028delta"))
    assert calibration.samples.shape == (12, 64) and "and the model" in calibration.source


def test_samples_come_from_all_over_a_long_text(checkpoint):
    tokenizer = load_model(checkpoint, 64).tokenizer
    samples = cut_samples(["a" * 50_000 + "b" * 50_000], tokenizer, 200, 16, seed=0)
    assert samples.shape == (200, 16)
    assert 0.25 < (samples == tokenizer.encode("b")[0]).float().mean() < 0.75


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ('{"text": "a"}\n{"text": ', "line 2 is not valid JSON"),
        ('{"prompt": "a"}', "line 1 must be"),
        ("\n", "no text"),
    ],
)
def test_bad_calibration_data_is_refused_by_line(tmp_path, content, named):
    (tmp_path / "data.jsonl").write_text(content)
    with pytest.raises(Refusal, match=named):
        user_documents(options(calibration_data=str(tmp_path / "data.jsonl")))


@pytest.mark.parametrize("given", ["My Data/corpus", "Once upon a time " * 30])
def test_calibration_data_is_always_a_path(given):
    with pytest.raises(Refusal, match=r"Cannot read .*--calibration_prompt"):
        user_documents(options(calibration_data=given))


def test_a_prompt_is_calibrated_on_and_not_recorded(checkpoint):
    model, recipe = load_model(checkpoint, 32), options(calibration_prompt="Private words")
    calibration = gather(model, recipe, user_documents(recipe), 4)
    assert "Private words" in model.tokenizer.decode(calibration.samples[0]) and "Private" not in calibration.source


def test_a_long_system_prompt_stays_with_its_answer(checkpoint, tmp_path):
    system = "Follow these rules. " * 5
    records = [{"system": system, "instruction": "q" * (1 + n % 9), "output": f"ANSWER {n}."} for n in range(40)]
    (tmp_path / "data.json").write_text(json.dumps(records))
    model = load_model(checkpoint, 256)
    recipe = options(calibration_data=str(tmp_path / "data.json"), calibration_seq_length=32)
    calibration = gather(model, recipe, user_documents(recipe), 48)
    assert calibration.source == "your data" and calibration.samples.numel() == pytest.approx(48 * 32, rel=0.15)
    texts = [model.tokenizer.decode(sample) for sample in (*calibration.samples, *calibration.held_out)]
    assert all(text.startswith(f"system\n{system}") and "ANSWER" in text for text in texts)
    assert len(set(texts)) == len(texts)


def test_a_large_file_is_drawn_from_evenly_and_never_held(tmp_path):
    records = [{"text": f"{n} " + "word " * 100} for n in range(10_000)]
    (tmp_path / "data.json").write_text(json.dumps(records))
    recipe = options(calibration_data=str(tmp_path / "data.json"), calibration_samples=8, calibration_seq_length=128)
    tracemalloc.start()
    documents = user_documents(recipe)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "data.json").stat().st_size / 3
    assert 0.3 < sum(int(document.split()[0]) < 5000 for document in documents) / len(documents) < 0.7


def test_lm_eval_tasks_give_their_training_split(tmp_path):
    tiny.write_tasks(tmp_path)
    documents = user_documents(options(calibration_tasks=("choice",), calibration_limit=2, include_path=tmp_path))
    assert documents == ["train 0? no", "train 1? yes"]
    with pytest.raises(Refusal, match="only the split that it is scored on"):
        user_documents(options(calibration_tasks=("rolling",), include_path=tmp_path))
