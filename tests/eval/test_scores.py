import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import tiny
from eval import llama as cli
from eval.answers import check_answers, ends_in_loop
from runtime.checkpoint.load import load_model
from runtime.engines.pytorch.eager import EagerEngine

TEXT = "The quick brown fox jumps over the lazy dog.\nIt does so every day, at noon. " * 9


def figures(command, *arguments):
    status, out, error = command(cli, *arguments, "--json")
    assert status == 0, error
    return json.loads(out.splitlines()[-1])


@pytest.mark.parametrize(("bos", "length"), [(True, 50), (False, 50), (True, 600)])
def test_figures_equal_those_worked_out_with_transformers(bos, length, tmp_path, command):
    model, other = (
        tiny.write_checkpoint(tmp_path / str(seed), seed=seed, bos=bos, max_position_embeddings=600) for seed in (0, 1)
    )
    (tmp_path / "text").write_text(TEXT)
    ids = transformers.AutoTokenizer.from_pretrained(model)(TEXT, add_special_tokens=False).input_ids
    cut = [torch.tensor([[0] * bos + ids[at : at + length - bos]]) for at in range(0, len(ids), length - bos)]
    q, p = (torch.cat([tiny.transformers_logits(m, w)[0, :-1] for w in cut]).log_softmax(-1) for m in (model, other))
    targets = torch.cat([window[0, 1:] for window in cut])

    got = figures(command, model, "--text", tmp_path / "text", "--max-seq-len", length, "--reference", other)
    assert got["tokens"] == len(targets)
    assert got["perplexity"] == pytest.approx(torch.nn.functional.nll_loss(q, targets).exp().item(), rel=1e-4)
    assert got["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=1e-4)
    early = torch.cat([torch.arange(window.shape[1] - 1) for window in cut]) < 32
    assert got["kl_by_position"][0] == pytest.approx((p.exp() * (p - q)).sum(-1)[early].mean().item(), rel=1e-4)
    assert got["top1"] == pytest.approx((p.argmax(-1) == q.argmax(-1)).float().mean().item())


def test_eval_gives_the_figures_of_the_export_check(bundle, checkpoint, command):
    folder, manifest = bundle
    got = figures(command, folder / "quantized", "--limit", 4, "--reference", checkpoint)
    assert got == {name: pytest.approx(value) for name, value in manifest["check"]["text"].items()}


def test_a_bundle_is_scored_on_the_emulator_to_its_last_position(bundle, command):
    got = figures(command, bundle[0], "--limit", 1, "--reference", bundle[0] / "quantized")
    assert got["tokens"] == 159 and 0 < got["kl"] < 0.005


def test_text_as_windows_saves_it_scores_the_same(checkpoint, tmp_path, command):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "windows").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (figures(command, checkpoint, "--text", tmp_path / name) for name in ("clean", "windows"))
    assert clean == saved


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"", "too little"), (TEXT.encode("utf-16"), "UTF-8"), (TEXT.encode("utf-16-le"), "UTF-8"), (None, "No such")],
)
def test_unusable_text_is_refused(checkpoint, tmp_path, command, content, named):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    status, _, error = command(cli, checkpoint, "--text", tmp_path / "text")
    assert status == 2 and named in error


def test_static_ranges_are_not_used_past_their_context(bundle, command):
    status, _, error = command(cli, bundle[0] / "quantized", "--max_seq_len", 200)
    assert status == 2 and "context of 160" in error


def test_qmode_is_answered_with_the_command_to_run(command):
    status, _, error = command(cli, "my model", "-qmode", "16a4w-hqq")
    assert status == 2 and "python -m export.llama --model 'my model' -qmode 16a4w-hqq --eval-only" in error


@given(start=st.integers(0, 20), period=st.integers(1, 12))
def test_a_repeated_phrase_is_a_loop_until_it_is_left(start, period):
    looping = [*range(100, 100 + start), *list(range(period)) * max(3, -(-16 // period))]
    assert ends_in_loop(looping)
    assert not ends_in_loop([*looping, 999])
    assert not ends_in_loop(list(range(period)) * 2)


def test_a_model_that_talks_in_circles_is_flagged(checkpoint):
    model = load_model(checkpoint, 160)
    reference = EagerEngine(load_model(checkpoint, 160).decoder)
    assert check_answers(model, reference).score.kl == pytest.approx(0, abs=1e-6)
    model.decoder.layers[1].mlp.down_proj.bias += 100 * model.decoder.lm_head.weight[50]
    broken = check_answers(model, reference)
    assert all(answer.loops for answer in broken.answers) and broken.score.kl > 1
