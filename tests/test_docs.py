import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_python_example_runs(checkpoint, tmp_path, monkeypatch):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "commands.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", checkpoint), names)
    assert not names["exact"].is_quantized and names["model"].is_quantized
    assert "model.pte" in names["manifest"]["files"] and (tmp_path / "checkpoint" / "config.json").exists()
