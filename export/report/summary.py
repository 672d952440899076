"""What an export prints when it ends: a table, or the manifest."""

import json
from collections.abc import Mapping
from pathlib import Path

from runtime import bundle, fleet
from runtime.cli.tables import print_rows, with_error
from runtime.records.manifest import Manifest
from runtime.records.program import Rows
from runtime.records.scores import Check, Row
from runtime.records.verdict import judge


def warnings(check: Check | None) -> Rows:
    for answer in check.chat.answers if check and check.chat else ():
        if answer.loops:
            yield "Warning", f'the answer to "{answer.question}" repeats itself'


def figures_of(row: Row, limit: float) -> str:
    score = row.score
    marks = ", gated" if row.is_gated else ""
    marks += ", past the limit" if row.is_past(limit) else ""
    perplexities = f"perplexity {score.perplexity:#.4g} (reference {score.reference_perplexity:#.4g})"
    return f"KL {score.kl:.4f}, top-1 {score.top1:.1%}, {perplexities}, {score.tokens} tokens{marks}"


def quality(check: Check, limit: float) -> Rows:
    text = check.text
    yield "Reference", check.reference
    if check.on.name:
        yield "Text", check.on.name
    yield "Perplexity", f"{text.perplexity:#.4g} (reference {text.reference_perplexity:#.4g}), on {text.tokens} tokens"
    yield "KL, top-1", f"{text.kl:.4f}, {text.top1:.1%}"
    if check.chat:
        asked = ", in your conversations" if check.chat.conversations else ""
        yield "On its own answers", f"KL {check.chat.score.kl:.4f}, top-1 {check.chat.score.top1:.1%}{asked}"
    for row in check.rows:
        yield f"On {row.on.name}", figures_of(row, limit)
    yield from warnings(check)
    for task in check.task_scores:
        for metric in task.metrics:
            figures = f"{with_error(metric.value, metric.stderr)} (reference {metric.reference:.4f})"
            yield task.name, f"{metric.name} {figures}, on {task.count} cases"


def solving(manifest: Manifest) -> Rows:
    history = manifest.solved
    if history.solved_again:
        yield "Solved again", history.solved_again
    for step in history.skipped_transforms:
        yield "Transforms", step
    for index, (name, kl) in enumerate(history.stages.items()):
        yield "KL by stage" if index == 0 else "", f"{kl:.4f}  {name}"


def size(manifest: Manifest) -> Rows:
    grids = ", ".join(f"{count} x {grid}" for grid, count in manifest.solved.grids.items())
    yield "Decoder weights", f"{manifest.bits_per_weight:.2f} bits each" + (f": {grids}" if grids else "")
    if manifest.cache_bits:
        yield "Context", f"{manifest.context} tokens, {manifest.cache_bits}-bit cache"
    if manifest.target and manifest.phone_file:
        yield manifest.target.phone_file, f"{manifest.phone_file.bytes / 1e6:.1f} MB"
        yield from manifest.phone_rows()


def print_summary(folder: Path, manifest: Manifest) -> None:
    rows = [*(quality(manifest.check, manifest.max_kl) if manifest.check else ()), *solving(manifest)]
    rows += manifest.verification.rows() if manifest.verification else []
    rows += size(manifest)
    rows += [("Time", f"{manifest.seconds['Total']:.0f} s"), ("Report", str(folder / bundle.REPORT))]
    print()
    print_rows([*rows, ("Written to", str(folder)), *judge(manifest).rows()])


def print_json(_folder: Path, manifest: Manifest) -> None:
    print(json.dumps(bundle.manifest_json(manifest)))


def print_fleet(folder: Path, listed: fleet.Fleet, manifests: Mapping[str, Manifest]) -> None:
    rows = list(fleet.target_rows(listed, manifests))
    if (folder / fleet.SHIP).exists():
        rows.append(("Apps download", str(folder / fleet.SHIP)))
    rows += [("Report", str(folder / bundle.REPORT)), ("Written to", str(folder))]
    print()
    print_rows([*rows, *fleet.judge_all(manifests).rows()])


def print_fleet_json(_folder: Path, listed: fleet.Fleet, manifests: Mapping[str, Manifest]) -> None:
    print(json.dumps(fleet.fleet_json(listed, fleet.judge_all(manifests))))
