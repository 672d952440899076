"""The whole job: preflight, quantize, check, lower, verify, publish."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from export.checks import remedies
from export.checks.quality import check, find_reference
from export.checks.tokenizer import ship_tokenizer
from export.lowering import compile_files, verify_files
from export.preflight import Job, check_output, input_paths, output_folder, preflight
from export.quantize.activations import cache_bits
from export.quantize.reuse import prepare
from export.recipe.idle_options import in_effect
from export.recipe.options import Recipe
from export.report.page import write_report
from export.weights.plan import bits_per_weight
from export.workspace import destination
from export.workspace.steps import Work, code_digest, input_digest, workshop
from runtime import bundle
from runtime.checkpoint.save import save_model
from runtime.model.layers import grids_of, weighted
from runtime.model.model import Model
from runtime.records.manifest import Manifest, Program
from runtime.records.phone_text import PhoneText
from runtime.records.scores import Check
from runtime.records.serialization import from_json
from runtime.records.verdict import Status, judge
from runtime.source import public_name
from runtime.system import ranks
from runtime.system.errors import CheckFailed, HalfbyteError, Refusal
from runtime.system.files import write_json
from runtime.system.privacy import without_folders
from runtime.system.progress import journal, note, stage

Announce = Callable[[Path, Manifest], None]
RESUME = "The finished steps are kept. The same command goes on from them."


def export(recipe: Recipe, model: Model | None = None, announce: Announce | None = None) -> tuple[Path, dict[str, Any]]:
    """Returns the bundle's folder and its `manifest.json`. `announce` is told of the bundle, whatever its verdict.

    A failed verdict raises `CheckFailed`. Under torchrun, only the first rank goes beyond the check.
    """
    began = time.perf_counter()
    with ranks.joined(recipe.device) as device, journal() as times:
        folder = ranks.from_first(output_folder(recipe))
        if not destination.was_publishing(destination.workshop_path(folder) / "0"):
            check_output(folder, recipe, model)
        with workshop(folder) as shop:
            staged = shop.folder / "new"
            with stage("Preflight"):
                job = preflight(recipe, model, device, shop.folder)
                destination.check_apart(folder, input_paths(job.model))
                phone_text = stage_tokenizer(job, staged)
                inputs = input_digest(job.model), job.recipe.solving, job.documents
                work = shop.part("model", code_digest(), *inputs, device.type, ranks.world())
            note("Going on from the steps that an earlier run finished." if work.folder.exists() else str(job.estimate))

            with explaining_stops():
                model = prepare(job.model, job.recipe, job.documents, job.windows[0], work)
                reference = find_reference(model, recipe.reference)
                checked = check(model, reference, job.text, job.windows, job.tasks, work)
                model = replace(model, history=model.history.with_check(checked))
                manifest = describe(model, job.recipe, checked)
                if ranks.rank():
                    ranks.wait()  # if the first rank is stopped, going on will take every rank's steps
                    return folder, bundle.manifest_json(manifest)
                with stage("Saving"):
                    save_model(model, staged / bundle.QUANTIZED, recipe.save_format)

                crash = None
                if phone_text and judge(manifest).status is not Status.FAILED:
                    try:
                        manifest = lower(model, job.recipe, manifest, phone_text, reference.model, staged, work)
                    except HalfbyteError as error:
                        crash, manifest = error, replace(manifest, failure=without_folders(str(error)))
                manifest = replace(manifest, seconds=times.seconds | {"Total": time.perf_counter() - began})
                folder, manifest = publish(manifest, staged, folder, shop)
            if announce:
                announce(folder, manifest)
            if crash is None:
                ranks.wait()
            if judge(manifest).status is Status.FAILED:
                raise explained(crash, manifest, model, job.recipe, folder)
            return folder, bundle.manifest_json(manifest)


@contextmanager
def explaining_stops() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise Refusal(f"The GPU ran out of memory. Free some, or try --effort quick.\n{RESUME}") from error
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(RESUME)
        raise


def stage_tokenizer(job: Job, staged: Path) -> PhoneText | None:
    """Begin the bundle with its tokenizer. If there will be a program, try the tokenizer as a phone would."""
    shutil.rmtree(staged, ignore_errors=True)  # what a stopped run left half written
    staged.mkdir()
    if job.recipe.lowers and not ranks.rank():
        return ship_tokenizer(job.model, staged, text_runner=not job.recipe.has_prefill_graph)
    job.model.tokenizer.save(staged)
    return None


def describe(model: Model, recipe: Recipe, checked: Check) -> Manifest:
    """All that is known before there is a program."""
    decoder = model.decoder
    shapes = [layer.shape for layer in weighted(decoder).values()]
    distinct = shapes[:-1] if decoder.config.tied else shapes  # the head is the last
    return Manifest(
        source=public_name(recipe.model),
        recipe=in_effect(recipe, model.history.recipe),
        context=decoder.context,
        can_chat=model.tokenizer.can_chat,
        stop_tokens=model.tokenizer.stop_ids,
        solved=model.history,
        weights=sum(rows * columns for rows, columns in distinct),
        bits_per_weight=bits_per_weight(decoder, grids_of(decoder)),
        cache_bits=cache_bits(model),
        max_kl=recipe.max_kl,
        check=checked,
        failure=model.history.missed_target,
        files={},
    )


def lower(
    model: Model, recipe: Recipe, manifest: Manifest, phone_text: PhoneText, reference: Model, staged: Path, work: Work
) -> Manifest:
    """Compile into `staged`, and run what was compiled."""
    target = recipe.target
    assert target
    tools = sorted(f"{each.name} {each.version}" for each in distributions()), os.environ.get("QNN_SDK_ROOT")
    steps = work.part("program", asdict(recipe), tools, shared=False)
    facts = steps.keep_files("compiled", lambda folder: compile_files(model, target, folder, recipe.verify), staged)
    manifest = replace(manifest, target=from_json(Program, facts | asdict(phone_text)))
    size = (staged / bundle.PHONE_PTE).stat().st_size / 1e6
    if recipe.target_size and size > recipe.target_size:
        return replace(manifest, failure=f"The file came to {size:.2f} MB, past --target-size. Try one a little lower.")
    if recipe.verify:
        manifest = replace(
            manifest, verification=verify_files(model, target, staged, facts["backend"], reference, facts)
        )
    if recipe.output_name and (alias := f"{recipe.output_name.removesuffix('.pte')}.pte") != bundle.PHONE_PTE:
        shutil.copyfile(staged / bundle.PHONE_PTE, staged / alias)
    return manifest


def publish(manifest: Manifest, staged: Path, folder: Path, shop: Work) -> tuple[Path, Manifest]:
    """Seal the staged files and move them into place. A failure keeps its checkpoint, under another name."""
    manifest = replace(manifest, files=bundle.describe_files(staged))
    verdict = judge(manifest)
    if verdict.status is Status.FAILED:
        for program in staged.glob("*.pte"):
            program.unlink()
        kept = {name: file for name, file in manifest.files.items() if (staged / name).exists()}
        changed = judge(replace(manifest, files=kept)) != verdict  # a reason that only the programs' hashes showed
        manifest = replace(manifest, files=kept, failure=verdict.reasons[-1] if changed else manifest.failure)
    write_report(staged, manifest)
    manifest = replace(manifest, files=manifest.files | {bundle.REPORT: bundle.describe_file(staged / bundle.REPORT)})
    write_json(staged / bundle.MANIFEST, bundle.manifest_json(manifest))
    if verdict.status is Status.FAILED:
        return destination.set_aside(staged, folder), manifest
    return destination.publish(staged, folder, shop.folder), manifest


def explained(crash: HalfbyteError | None, manifest: Manifest, model: Model, recipe: Recipe, kept: Path) -> Exception:
    """The error for a failed verdict, with what to try."""
    error = crash or CheckFailed("\n".join(judge(manifest).reasons))
    for failed in [each for each in model.history.checks if each.past(recipe.max_kl)][-1:]:
        error.add_note(remedies.for_kl(model, recipe, failed))
    error.add_note(f"The quantized checkpoint is kept in {kept / bundle.QUANTIZED}.")
    return error
