"""Writes `report.html`: one file, with no script and nothing to fetch."""

import shlex
from pathlib import Path
from typing import Any

import jinja2

from eval.metrics import ROWS
from export import summary
from runtime import bundle
from runtime.tables import phone

Manifest = dict[str, Any]


def verdict(manifest: Manifest) -> tuple[str, str, str]:
    """Its kind, its headline, and what that rests on."""
    if failure := manifest.get("failure"):
        return "bad", "Do not ship this", failure
    kl, limit = manifest["check"]["text"]["kl"], manifest["recipe"]["max_kl"]
    checked = f"KL from the reference is {kl:.4f}, where {limit} is allowed."
    if "target" not in manifest:
        return "partial", "Checked, not compiled", f"{checked} This folder has a quantized checkpoint and no .pte."
    if not (verification := manifest.get("verification")):
        return "partial", "Compiled, not verified", f"{checked} The compiled program was not run."
    ran = f"{verification['ran']}, run {summary.where(verification)}, computes what was checked"
    return "good", "Checked and verified", f"{checked} {ran}. It has not run on a phone."


def commands(manifest: Manifest) -> dict[str, str]:
    ask = f"--prompt {shlex.quote('What is the capital of France?')}" + " --chat" * manifest["can_chat"]
    if "failure" in manifest or "target" not in manifest:
        return {"Try the quantized checkpoint": f"python -m runtime.generate OUT/{bundle.QUANTIZED} {ask}"}
    source = (
        "OUT" if bundle.host_file(manifest["target"]["backend"]) in manifest["files"] else f"OUT/{bundle.QUANTIZED}"
    )
    libraries = " --qnn-libs $QNN_SDK_ROOT" * (manifest["target"]["backend"] == "qnn")
    return {
        "Check the files": "python -m runtime.inspect OUT",
        "Try it on this machine": f"python -m runtime.generate {source} {ask}",
        "Run it on a phone, over adb, with the runner that docs/phones.md builds": (
            f"python -m runtime.deploy OUT{libraries} {ask}"
        ),
    }


def write_report(folder: Path, manifest: Manifest) -> None:
    manifest = manifest | {
        "files": {name: {"bytes": (folder / name).stat().st_size} for name in bundle.files_in(folder)}
    }
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    source, target = manifest["source"], manifest.get("target")
    page = environment.get_template("report.html").render(
        manifest,
        name=source["checkpoint"] if isinstance(source, dict) else source,
        verdict=verdict(manifest),
        where=summary.where,
        stretch=ROWS,
        warnings=list(summary.warnings(manifest)),
        facts=[*summary.size(manifest), *(phone(target) if target else ())],
        commands=commands(manifest),
    )
    (folder / bundle.REPORT).write_text(page, encoding="utf-8")
