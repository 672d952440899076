"""Describes a finished model in a manifest, seals its bundle, and puts that in place."""

from dataclasses import replace
from pathlib import Path

from export.recipe.idle_options import with_solved
from export.recipe.settings import Settings
from export.report.page import write_report
from export.weights.plan import bits_per_weight
from export.workspace import destination
from runtime import bundle
from runtime.model.activations import cache_bits
from runtime.model.layers import grids_of
from runtime.model.model import Model
from runtime.records.manifest import Manifest
from runtime.records.scores import Check
from runtime.records.verdict import Status, failures, judge
from runtime.system.files import write_json


def describe(model: Model, settings: Settings, checked: Check) -> Manifest:
    """All that is known before there is a program."""
    decoder = model.decoder
    return Manifest(
        source=settings.output.source_name,
        recipe=with_solved(settings.quantize.record, model.history.recipe),
        context=decoder.context,
        can_chat=model.tokenizer.can_chat,
        stop_tokens=model.tokenizer.stop_ids,
        solved=model.history,
        weights=model.history.origin.weight_count,
        bits_per_weight=bits_per_weight(decoder, grids_of(decoder)),
        cache_bits=cache_bits(decoder),
        max_kl=settings.check.max_kl,
        max_task_drop=settings.check.max_task_drop,
        check=checked,
        failure=model.history.missed_target,
        files={},
    )


def without_programs(manifest: Manifest, staged: Path) -> Manifest:
    """A failed bundle keeps no program, so that none can be shipped by mistake."""
    reasons = list(failures(manifest))
    if manifest.target:
        for program in staged.glob(f"*{Path(manifest.target.phone_file).suffix}"):
            program.unlink()
    kept = replace(manifest, files={name: file for name, file in manifest.files.items() if (staged / name).exists()})
    if list(failures(kept)) != reasons:  # only the programs' hashes showed the last reason
        return replace(kept, failure=reasons[-1])
    return kept


def publish(manifest: Manifest, staged: Path, folder: Path, workshop: Path) -> tuple[Path, Manifest]:
    """Seal the staged files and move them into `folder`. A failure keeps its checkpoint, under another name."""
    manifest = replace(manifest, files=bundle.describe_files(staged))
    failed = judge(manifest).status is Status.FAILED
    if failed:
        manifest = without_programs(manifest, staged)
    write_report(staged, manifest)
    manifest = replace(manifest, files=manifest.files | {bundle.REPORT: bundle.describe_file(staged / bundle.REPORT)})
    write_json(staged / bundle.MANIFEST, bundle.manifest_json(manifest))
    if failed:
        return destination.set_aside(staged, folder), manifest
    return destination.publish(staged, folder, workshop), manifest
