"""Writes `report.html`: one file, with no script and nothing to fetch."""

import shlex
from pathlib import Path

import jinja2

from backends.catalog import find_backend
from eval.metrics import ROWS
from export.report import summary
from runtime import bundle
from runtime.records.manifest import Manifest
from runtime.records.program import PteProgram
from runtime.records.verdict import Status, judge

HEADLINES = {
    Status.VERIFIED: "Checked and verified",
    Status.UNVERIFIED: "Not verified",
    Status.FAILED: "Do not ship this",
}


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
        found["Run it on a phone, over adb, with the runner that docs/phones.md builds"] = f"{deploy} {ask}"
    return found


def write_report(folder: Path, manifest: Manifest) -> None:
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    verdict = judge(manifest)
    page = environment.get_template("report.html").render(
        vars(manifest),
        verdict=verdict,
        headline=HEADLINES[verdict.status],
        stretch=ROWS,
        warnings=list(summary.warnings(manifest.check)),
        facts=list(summary.size(manifest)),
        commands=commands(manifest),
    )
    (folder / bundle.REPORT).write_text(page, encoding="utf-8")
