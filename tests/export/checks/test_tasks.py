"""The user's task gates an export. Here it is to say what the float model says, which 4 bits often cannot."""

import html
import json

import pytest

import tiny
from export import llama
from runtime.decoding.conversation import Conversation
from runtime.engines.runnable import Runnable
from runtime.records.tasks import Metric

COUNT = 12


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    model, rows = Runnable(str(tiny.write_checkpoint(folder / "float", printable=True)), 128), []
    for number in range(COUNT):
        question = f"<b>Secret {number}</b>"
        answer = "".join(Conversation(model.tokenizer, 128, chat=True).reply(model.start(), question, 6))
        rows.append(json.dumps({"q": question, "a": answer}))
    (folder / "test.jsonl").write_text("\n".join(rows))
    task = {"task": "mine", "dataset_path": "json", "test_split": "test", "output_type": "generate_until"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(folder / "test.jsonl")}}, "doc_to_text": "q"}
    task |= {"doc_to_target": "a", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6}}
    (folder / "mine.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    solve = "--model", folder / "float", "-qmode", "int4", "--effort", "none", "--max_seq_len", 128
    return solve, ("--tasks", "mine", "--include_path", folder, "--apply_chat_template", "--max-kl", 9)


def test_a_score_that_falls_past_the_limit_fails_and_stays_failed_and_the_report_has_the_cases(
    flags, command, tmp_path
):
    solve, task = flags
    status, _, error = command(llama, *solve, *task, "--max-task-drop", 0.05, "--log_samples", "-o", tmp_path / "a")
    kept = tmp_path / "a-unfinished"
    assert status == 1 and "On mine, exact_match fell from 1 to" in error and not (tmp_path / "a").exists()

    samples = map(json.loads, (kept / "samples-quantized-mine.jsonl").read_text().splitlines())
    wrong = {sample["doc"]["q"]: sample["filtered_resps"][0] for sample in samples if not sample["exact_match"]}
    (score,) = json.loads((kept / "manifest.json").read_text())["check"]["task_scores"]
    assert (score["count"], score["lost"]) == (COUNT, len(wrong)) and 0 < len(wrong) < COUNT
    assert score["metrics"][0]["value"] == pytest.approx(1 - len(wrong) / COUNT) and score["metrics"][0]["stderr"] > 0
    page = (kept / "report.html").read_text()
    assert "<b>" not in page and page.count("Secret") == len(wrong)
    assert all(question in html.unescape(page) and answer in html.unescape(page) for question, answer in wrong.items())
    assert not any("Secret" in path.read_text() for path in [kept / "manifest.json", *kept.glob("quantized/*.json")])

    again = "--model", kept / "quantized", "--max-kl", 9
    assert command(llama, *again, "-o", tmp_path / "b")[0] == 1
    assert command(llama, *again, *task, "--max-task-drop", 1, "-o", tmp_path / "c")[0] == 0


def test_without_a_limit_the_verdict_names_the_fall(flags, command, tmp_path):
    status, table, _ = command(llama, *flags[0], *flags[1], "-o", tmp_path)
    assert status == 0 and "Not gated, but on mine, exact_match fell" in table and f"on {COUNT} cases" in table


def test_a_limit_without_a_task_is_refused(flags, command, tmp_path):
    status, _, error = command(llama, *flags[0], "--max-task-drop", 0, "-o", tmp_path)
    assert status == 2 and "give --tasks" in error


@pytest.mark.parametrize(
    ("value", "reference", "higher_is_better", "is_past"),
    [(0.78, 0.8, True, False), (0.77, 0.8, True, True), (20.3, 20, False, False), (21, 20, False, True)],
)
def test_a_metric_that_should_be_low_is_held_to_a_share(value, reference, higher_is_better, is_past):
    assert Metric("m", value, reference, None, None, higher_is_better).is_past(0.02) == is_past
