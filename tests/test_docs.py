"""The manual's examples, on a tiny model."""

import io
import re
import shlex
from importlib import import_module
from pathlib import Path

import pytest

import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND = re.compile(r"^(?:python|torchrun .*?) -m ((?:export|eval|runtime)\.\w+) (.*)", re.MULTILINE)
QUICK = {
    "export.llama": "--calibration_seq_length 16 --limit 1 --max-kl 9",
    "eval.llama": "--limit 1",
    "runtime.generate": "--max_new_tokens 3",
    "runtime.bench": "--max_new_tokens 3 --runs 1",
}


def commands(page):
    return [(module, shlex.split(line, comments=True)) for module, line in COMMAND.findall(page.read_text())]


def test_the_python_example_runs(checkpoint, tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint), names)
    assert not names["exact"].is_quantized and names["model"].is_quantized
    assert "model.pte" in names["manifest"]["files"] and (tmp_path / "checkpoint" / "config.json").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md", "docs/running.md"])
def test_a_pages_commands_run_in_order(page, tmp_path, command, monkeypatch):
    """In one process, and without --compile: the tests of ranks and of packed kernels cover those."""
    monkeypatch.chdir(tmp_path)
    source = tiny.write_checkpoint(tmp_path / "source", max_position_embeddings=1024, num_hidden_layers=1)
    tiny.write_tasks(tmp_path)
    Path("my.txt").write_text("Some text of the user's own.")
    stand_ins = {"SOURCE": source, "FILE": "my.txt", "wikitext": "rolling", "wikitext,hellaswag": "rolling,choice"}
    listed = commands(ROOT / page)
    assert len(listed) > 2
    for module, words in listed:
        words = [source if "/SmolLM2" in word else stand_ins.get(word, word) for word in words if word != "--compile"]
        words += QUICK.get(module, "").split() + ["--include_path", "."] * ("--tasks" in words)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"A turn.\n")))
        status, out, errors = command(import_module(module), *words)
        assert status == 0 and out, (module, words, errors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    for module, words in commands(page):
        import_module(module).parser().parse(words)
    for target, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
