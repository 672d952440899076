"""The built-in calibration text: its shares, and that it is apart from the check's."""

import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from eval import built_in
from eval.languages import LANGUAGES
from export.calibration import library, mix
from export.calibration.samples import built_in_samples, gather
from export.recipe.options import Recipe
from export.recipe.settings import CalibrationOptions
from runtime.checkpoint.load import load_model

CYRILLIC, THAI = "[\u0400-\u04ff]", "[\u0e00-\u0e7f]"


def share_with(script, samples, tokenizer):
    texts = [tokenizer.decode(sample) for sample in samples.tolist()]
    return sum(len(re.findall(script, text)) > 4 for text in texts) / len(texts)


@given(named=st.lists(st.sampled_from(list(LANGUAGES)), unique=True, max_size=4), count=st.integers(1, 300))
def test_any_number_of_samples_is_near_the_shares(named, count):
    shares = mix.shares(named)
    drawn = Counter(mix.schedule(shares, count))
    assert sum(shares.values()) == pytest.approx(1) and drawn.total() == count
    assert all(abs(drawn[kind] - share * count) <= 1 + share * len(shares) / 2 for kind, share in shares.items())


def test_the_default_effort_sees_every_language_and_kind():
    assert set(mix.schedule(mix.shares(()), 120)) == set(mix.shares(()))


def test_a_named_language_gets_most_of_the_samples(checkpoint):
    model = load_model(checkpoint, 64)
    usual, thai = (built_in_samples(model, 60, 64, 0, named) for named in ((), ["th"]))
    assert share_with(CYRILLIC, usual, model.tokenizer) > 0.02
    assert share_with(THAI, usual, model.tokenizer) < 0.1 and share_with(THAI, thai, model.tokenizer) > 0.4


def test_a_named_language_is_calibrated_on_however_much_data_there_is(checkpoint):
    model, options = load_model(checkpoint, 64), CalibrationOptions.of(Recipe(languages=("th",)))
    samples = gather(model, options, ["plain words " * 5000], 40).samples
    assert 0.1 < share_with(THAI, samples, model.tokenizer) < 0.4


@pytest.mark.parametrize("chat", [True, False], ids=["chat model", "base model"])
def test_the_model_writes_every_kind_once_its_texts_run_out(tmp_path, monkeypatch, chat):
    model = load_model(str(tiny.write_checkpoint(tmp_path, chat=chat, num_hidden_layers=1)), 32)
    monkeypatch.setattr("export.calibration.samples.cut_samples", lambda *_: [])
    samples = built_in_samples(model, 150, 32, 0, ["de"])
    assert samples.shape == (150, 32) and (samples[:, 0] == 0).all()


def test_no_stretch_of_a_check_text_is_calibrated_on():
    def stretches(paths, size=60):
        texts = [" ".join(path.read_text().split()) for path in paths]
        found = {text[at : at + size] for text in texts for at in range(len(text) - size)}
        return {stretch for stretch in found if '"' not in stretch}  # JSON's own scaffolding may repeat

    folder = Path(built_in.__file__).parent
    checked = stretches([folder / "check.txt", *(folder / "texts").iterdir()])
    assert len(checked) > 10_000 and not checked & stretches(library.FOLDER.iterdir())


@pytest.mark.parametrize("languages", [(), ("de", "zh")])
def test_the_model_writes_nothing_for_the_ranges_alone(checkpoint, monkeypatch, languages):
    monkeypatch.delattr("export.calibration.samples.write_samples")
    model, options = load_model(checkpoint, 128), CalibrationOptions.of(Recipe(languages=languages))
    samples = gather(model, options, [], 0).samples
    assert samples.shape == (32, 128) and (samples == tiny.SPECIAL.index("<|turn|>")).any()
