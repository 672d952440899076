import json

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tiny
from eval import llama as cli
from eval.harness import EngineLM, metrics
from export import llama as export_cli
from runtime.engines.runnable import Runnable


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    tiny.write_tasks(folder)
    return folder


def figures(command, *arguments):
    status, out, error = command(cli, *arguments, "--json")
    assert status == 0, error
    return json.loads(out.splitlines()[-1])


@pytest.mark.parametrize(("names", "shots"), [("choice,rolling,writing", 0), ("choice", 2)])
def test_figures_equal_those_of_lm_evals_own_model(checkpoint, tasks, command, names, shots, tmp_path):
    theirs = lm_eval.simple_evaluate(
        HFLM(checkpoint, device="cpu", dtype="float32", max_length=128, batch_size=1),
        tasks=names.split(","),
        task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
        limit=5,
        num_fewshot=shots,
    )
    arguments = "--tasks", names, "--include_path", tasks, "--limit", 5, "--num_fewshot", shots, "--max_seq_len", 128
    ours = figures(command, checkpoint, *arguments, "--batch_size", 3, "--output_path", tmp_path / "saved.json")
    assert ours.keys() == set(names.split(",")) and ours == json.loads((tmp_path / "saved.json").read_text())
    for task, expected in metrics(theirs).items():
        assert expected and ours[task] == pytest.approx(expected, rel=1e-3)


def test_tasks_outside_a_git_repository_print_no_git_error(checkpoint, tasks, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert cli.main([checkpoint, "--tasks", "choice", "--include_path", str(tasks), "--limit", "1"]) == 0
    assert "fatal" not in capfd.readouterr().err


def test_batched_answers_equal_those_of_lm_evals_own_model(tmp_path):
    folder = str(tiny.write_checkpoint(tmp_path))
    options = {"until": ["ee"], "max_gen_toks": 14}
    prompts = ["A", "Some longer words", "Mid length"]
    requests = [lm_eval.api.instance.Instance("generate_until", {}, (prompt, dict(options)), 0) for prompt in prompts]
    model = Runnable(folder, 64)
    ours = EngineLM(model.start(), model.tokenizer, 64, batch_size=3).generate_until(requests)
    assert ours == HFLM(folder, device="cpu", max_length=64).generate_until(requests) and all(ours)


def test_tasks_run_on_the_program_and_on_the_quantized_checkpoint(bundle, tasks, command):
    arguments = "--tasks", "rolling", "writing", "--include_path", tasks, "--limit", 2
    compiled, eager = (
        figures(command, source, *arguments)["rolling"] for source in (bundle[0], bundle[0] / "quantized")
    )
    assert compiled["bits_per_byte"] == pytest.approx(eager["bits_per_byte"], rel=0.005)
    assert "word_perplexity" in compiled


def test_the_export_check_runs_tasks_on_both_models(checkpoint, tasks, command, tmp_path):
    arguments = "--tasks", "rolling", "--include_path", tasks, "--limit", 2, "--max_seq_len", 256
    status, out, error = command(export_cli, "--model", checkpoint, "-qmode", "int8", *arguments, "-o", tmp_path)
    assert status == 0 and "word_perplexity" in out, error
    recorded = json.loads((tmp_path / "manifest.json").read_text())["check"]["tasks"]
    assert recorded["reference"] == figures(command, checkpoint, *arguments) != recorded["quantized"]


@pytest.mark.parametrize(
    ("task", "change", "flags", "named"),
    [
        ("choice", {"doc_to_choice": ["no " * 20, "yes"]}, (), "past the context"),
        ("choice", {}, ("--num_fewshot", 50), "lm-eval cannot run"),
        ("writing", {"generation_kwargs": {"until": ["e"], "max_gen_toks": 256}}, (), "lm-eval cannot run"),
        ("writing", {"generation_kwargs": {"max_gen_toks": 4, "do_sample": True, "temperature": 1}}, (), "sampling"),
    ],
)
def test_a_task_that_cannot_run_is_refused_before_solving(checkpoint, command, tmp_path, task, change, flags, named):
    tiny.write_tasks(tmp_path)
    path = tmp_path / f"{task}.yaml"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    arguments = "--model", checkpoint, "-qmode", "int8", "--max_seq_len", 32, "-o", tmp_path / "out", *flags
    status, _, errors = command(export_cli, *arguments, "--tasks", task, "--include_path", tmp_path)
    assert status == 2 and named in errors and "Weights" not in errors
