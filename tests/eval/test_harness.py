import json

import lm_eval
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import tiny
from eval import llama as cli
from eval.harness import EngineLM
from eval.metrics import standard_error
from eval.task_results import metrics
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


def test_a_chat_template_and_a_system_instruction_are_applied_as_lm_eval_does(checkpoint, tasks, command, tmp_path):
    options = {"apply_chat_template": True, "system_instruction": "Be brief.", "limit": 3, "num_fewshot": 1}
    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    model = HFLM(checkpoint, device="cpu", dtype="float32", max_length=200)
    theirs = lm_eval.simple_evaluate(model, tasks=["choice"], task_manager=manager, **options)
    flags = "--apply_chat_template", "--system_instruction", "Be brief.", "--limit", 3, "--num_fewshot", 1
    flags += "--log_samples", "--output_path", tmp_path / "a.json", "--max_seq_len", 200
    ours = figures(command, checkpoint, "--tasks", "choice", "--include_path", tasks, *flags)
    assert ours["choice"] == pytest.approx(metrics(theirs)["choice"], rel=1e-3)
    samples = [json.loads(line) for line in (tmp_path / "a-samples" / "1-choice.jsonl").read_text().splitlines()]
    prompts = [sample["arguments"][0][0] for sample in samples]
    assert prompts == [sample["arguments"][0][0] for sample in theirs["samples"]["choice"]]
    assert prompts[0].startswith("<s><|turn|>system\nBe brief.")


def test_several_sources_get_the_figures_that_each_gets_alone(
    checkpoint, bundle, tasks, command, tmp_path, monkeypatch
):
    loads, load = [], TaskManager.load
    monkeypatch.setattr(TaskManager, "load", lambda *arguments: loads.append(1) or load(*arguments))
    (text := tmp_path / "a.txt").write_text("Some words of the user's own, and then some more of them. " * 4)
    sources, flags = (bundle[0] / "quantized", checkpoint), ("--reference", checkpoint, "--text", text)
    task = "--tasks", "choice", "--include_path", tasks
    both = figures(command, *sources, *flags, *task)
    assert len(loads) == 1
    quantized, same = both["sources"]
    assert quantized["texts"][str(text)] == figures(command, sources[0], *flags)
    assert quantized["tasks"] == figures(command, sources[0], *task) and same["tasks"] == both["reference"]["tasks"]
    assert (
        same["texts"][str(text)]["kl"] == 0 and quantized["bytes"] == (sources[0] / "model.safetensors").stat().st_size
    )
    table = command(cli, *sources, *flags, *task)[1]
    score = quantized["texts"][str(text)]
    assert f"{score['kl']:.4f} ± {score['kl_stderr']:.4f}" in table and "choice, 6 cases" in table


def test_kls_standard_error_is_the_spread_of_its_mean_though_neighbouring_tokens_err_alike():
    generator, errors, means = torch.Generator().manual_seed(0), [], []
    for _ in range(300):
        by_token = torch.rand(160, generator=generator).repeat_interleave(8).view(-1, 32)
        errors.append(standard_error(torch.stack([torch.full((40,), 32.0), by_token.sum(1)], 1)))
        means.append(by_token.mean())
    assert sum(errors) / 300 == pytest.approx(torch.stack(means).std().item(), rel=0.12)
