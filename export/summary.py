"""The table that ends an export."""

from pathlib import Path
from typing import Any

from runtime import bundle
from runtime.tables import Rows, phone, print_rows


def where(verification: dict[str, Any]) -> str:
    return "on the emulator" if verification["ran"] == bundle.EMULATOR_PTE else "on this CPU"


def warnings(manifest: dict[str, Any]) -> Rows:
    for answer in (manifest.get("check", {}).get("chat") or {}).get("answers", ()):
        if answer["loops"]:
            yield "Warning", f'the answer to "{answer["question"]}" repeats itself'


def quality(manifest: dict[str, Any]) -> Rows:
    check, text = manifest["check"], manifest["check"]["text"]
    yield "Reference", check["reference"]
    yield (
        "Perplexity",
        f"{text['perplexity']:.2f} (reference {text['reference_perplexity']:.2f}), on {text['tokens']} tokens",
    )
    yield "KL, top-1", f"{text['kl']:.4f}, {text['top1']:.1%}"
    if chat := check["chat"]:
        yield "On its own answers", f"KL {chat['score']['kl']:.4f}, top-1 {chat['score']['top1']:.1%}"
    yield from warnings(manifest)
    for task, figures in check["tasks"].get("quantized", {}).items():
        for name, value in figures.items():
            if not name.endswith("_stderr"):
                yield task, f"{name} {value:.4f} (reference {check['tasks']['reference'][task][name]:.4f})"
    if reason := manifest["solved"].get("solved_again"):
        yield "Solved again", f"{reason}; the KL above is the cost"
    for step in manifest["solved"].get("transforms", ()):
        if step.startswith("skipped"):
            yield "Transforms", step
    for index, (name, kl) in enumerate(manifest["solved"].get("stages", {}).items()):
        yield "KL by stage" if index == 0 else "", f"{kl:.4f}  {name}"
    if verification := manifest.get("verification"):
        worst = max(verification["kl"].values())
        ran = f"{verification['ran']} {where(verification)}"
        yield "Verified", f"{ran}: KL {worst:.5f} from eager (limit {verification['tolerance']})"
    elif "target" in manifest:
        yield "Verified", "no (--no-verify)"


def size(manifest: dict[str, Any]) -> Rows:
    grids = ", ".join(f"{count} x {grid}" for grid, count in manifest["solved"].get("grids", {}).items())
    yield "Decoder weights", f"{manifest['bits_per_weight']:.2f} bits each" + (f": {grids}" if grids else "")
    if manifest["cache_bits"]:
        yield "Context", f"{manifest['context']} tokens, {manifest['cache_bits']}-bit cache"
    if program := manifest["files"].get(bundle.PHONE_PTE):
        yield bundle.PHONE_PTE, f"{program['bytes'] / 1e6:.1f} MB"


def print_summary(folder: Path, manifest: dict[str, Any]) -> None:
    rows = [*quality(manifest), *size(manifest), *(phone(manifest["target"]) if "target" in manifest else ())]
    rows += [("Time", f"{manifest['seconds']['Total']:.0f} s"), ("Report", str(folder / bundle.REPORT))]
    print()
    print_rows([*rows, ("Written to", str(folder))])
