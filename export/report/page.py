"""Writes `report.html`: one file, with no script and nothing to fetch."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jinja2

from backends.catalog import find_backend
from eval.metrics import ROWS
from export.report import summary
from runtime import bundle, fleet
from runtime.cli.tables import with_error
from runtime.records.manifest import Manifest
from runtime.records.program import PteProgram
from runtime.records.serialization import from_json
from runtime.records.tasks import Case
from runtime.records.verdict import Status, Verdict, judge
from runtime.system.files import read_json

HEADLINES = {
    Status.VERIFIED: "Checked and verified",
    Status.UNVERIFIED: "Not verified",
    Status.FAILED: "Do not ship this",
}
SHOWN_CASES = 20  # of each task. task_cases.json has them all


@dataclass(frozen=True)
class Weights:
    """One quantized model, and the programs that were made of it. A fleet's NPUs share one."""

    names: list[str]
    manifest: Manifest
    cases: list[Case]


def commands(manifest: Manifest) -> dict[str, str]:
    ask = f"--prompt {shlex.quote('What is the capital of France?')}" + (" --chat" if manifest.can_chat else "")
    if manifest.target is None or manifest.phone_file is None:
        return {"Try the quantized checkpoint": f"python -m runtime.generate OUT/{bundle.QUANTIZED} {ask}"}
    source = "OUT" if manifest.target.host_file in manifest.files else f"OUT/{bundle.QUANTIZED}"
    found = {
        "Check the files": "python -m runtime.inspect OUT",
        "Try it on this machine": f"python -m runtime.generate {source} {ask}",
    }
    if isinstance(manifest.target, PteProgram):
        deploy = f"python -m runtime.deploy OUT {find_backend(manifest.target.backend).deploy_flags}".strip()
        found["Run it on a phone, over adb, with the runner that docs/library.md builds"] = f"{deploy} {ask}"
    return found


def read_cases(folder: Path) -> list[Case]:
    path = folder / bundle.TASK_CASES
    return [from_json(Case, case, path) for case in read_json(path)["cases"]] if path.exists() else []


def write_page(
    folder: Path, verdict: Verdict, programs: Mapping[str, Manifest], weights: list[Weights], tried: dict[str, str]
) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    page = jinja2.Environment(loader=loader, autoescape=True).get_template("report.html")
    values = {"verdict": verdict, "headline": HEADLINES[verdict.status], "programs": programs, "commands": tried}
    helpers = {"summary": summary, "judge": judge, "with_error": with_error, "stretch": ROWS, "shown": SHOWN_CASES}
    (folder / bundle.REPORT).write_text(page.render(values | helpers, all_weights=weights), encoding="utf-8")


def write_report(folder: Path, manifest: Manifest) -> None:
    name = (manifest.target and manifest.target.required_soc) or "Any CPU"
    weights = Weights([name], manifest, read_cases(folder))
    write_page(folder, judge(manifest), {name: manifest}, [weights], commands(manifest))


def write_fleet_report(folder: Path, targets: Mapping[str, list[str]], manifests: Mapping[str, Manifest]) -> None:
    by_digest: dict[str | None, Weights] = {}
    for name, manifest in manifests.items():
        key = manifest.check.model_digest if manifest.check else None
        by_digest.setdefault(key, Weights([], manifest, read_cases(folder / name))).names.extend(targets[name])
    programs = {", ".join(targets[name]): manifest for name, manifest in manifests.items()}
    tried = {"Check the files": "python -m runtime.inspect OUT"}
    write_page(folder, fleet.judge_all(manifests), programs, list(by_digest.values()), tried)
