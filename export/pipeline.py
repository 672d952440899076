"""The whole job. Data moves one way:

preflight -> transforms -> weights -> activation ranges -> check -> lower -> verify -> publish
"""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from backends.target import Target
from eval.tasks import TaskRun
from export.app.chat_proof import CompiledTemplate, compile_template
from export.app.index import write_index
from export.checks import remedies
from export.checks.quality import Reference, check, find_reference
from export.checks.tasks import check_tasks
from export.checks.tokenizer import ship_tokenizer
from export.lowering import add_alias, compile_program, verify_program
from export.preflight import Job, check_output, input_paths, output_folder, preflight
from export.publishing import describe, publish
from export.quantize.reuse import keep_weights
from export.quantize.stages import quantize
from export.recipe.options import Recipe
from export.recipe.settings import OutputOptions, Settings
from export.workspace import destination
from export.workspace.steps import Work, code_digest, input_digest, workshop
from runtime import bundle
from runtime.checkpoint.save import save_model
from runtime.model.model import Model
from runtime.records.manifest import Manifest
from runtime.records.phone_text import PhoneText
from runtime.records.scores import Check
from runtime.records.verdict import Status, failures, judge
from runtime.system import collectives, ranks
from runtime.system.errors import CheckFailed, HalfbyteError, Refusal
from runtime.system.marks import collective
from runtime.system.privacy import without_folders
from runtime.system.progress import journal, note, stage

Announce = Callable[[Path, Manifest], None]
RESUME = "The finished steps are kept. The same command goes on from them."
TASK_REMEDY = (
    "Export the float model with the task's text as --calibration_data, or with --target-kl or 8-bit weights. "
    "To accept the loss, run the task again with a higher --max-task-drop."
)


@collective
def export(
    recipe: Recipe, model: Model | None = None, announce: Announce | None = None, tasks: TaskRun | None = None
) -> tuple[Path, dict[str, Any]]:
    """Returns the bundle's folder and its `manifest.json`. `announce` is told of the bundle, whatever its verdict.

    `model` and `tasks` are in memory, to take in place of the recipe's. A failed verdict raises `CheckFailed`.
    Under torchrun, only the first rank goes beyond the check.
    """
    began = time.perf_counter()
    with ranks.joined(recipe.device) as device, journal() as times, opened_output(recipe, model) as (folder, shop):
        staged = shop.folder / "new"
        with stage("Preflight"):
            job = preflight(recipe, model, device, shop.folder, tasks)
            destination.check_apart(folder, input_paths(job.model))
            phone_text, template = stage_text(job, staged) or (None, None)
        settings, work = job.settings, work_for(job, shop, device)

        with explaining_stops():
            model = quantized(job, work)

            reference = find_reference(model, settings.check.reference)
            checked = checked_against(reference, model, job, staged, work)
            limits = settings.check.max_kl, settings.check.max_task_drop
            model = replace(model, history=model.history.with_check(checked, *limits))
            manifest = describe(model, settings, checked)
            if not ranks.is_first():
                collectives.barrier()  # if the first rank is stopped, going on will take every rank's steps
                return folder, bundle.manifest_json(manifest)
            with stage("Saving"):
                save_model(model, staged / bundle.QUANTIZED, settings.output.save_format)

            crash, output, target = None, settings.output, settings.output.lowers_for
            if target and judge(manifest).status is not Status.FAILED:
                try:
                    program = compile_program(model, target, staged, output.verifies, work)
                    manifest = replace(manifest, target=program, phone_text=phone_text)
                    if phone_text and template:
                        write_index(staged, program, model.tokenizer, phone_text, template)
                    manifest = verified(model, target, output, manifest, reference.model, staged)
                except HalfbyteError as error:
                    crash, manifest = error, replace(manifest, failure=without_folders(str(error)))

            manifest = replace(manifest, seconds=times.seconds | {"Total": time.perf_counter() - began})
            written, manifest = publish(manifest, staged, folder, shop.folder)
        if announce:
            announce(written, manifest)
        if crash is None:
            collectives.barrier()
        if judge(manifest).status is Status.FAILED:
            raise explained(crash, manifest, model, settings, written)
        if written != folder:
            raise Refusal(f"Other files appeared in {folder} meanwhile, so the bundle is in {written}.")
        return folder, bundle.manifest_json(manifest)


@collective
def quantized(job: Job, work: Work) -> Model:
    """The job's model after the transforms, the weights and the activation ranges, or what of those it still needs."""
    options = job.settings.quantize
    if job.keeps_weights:
        model = keep_weights(job.model, options, job.documents, work)
    else:
        model = quantize(job.model, options, job.documents, job.texts.gated[0].windows[0], work)
        model = replace(model, history=replace(model.history, solved_again=job.solves_again))
    return replace(model, history=replace(model.history, languages=job.settings.check.languages))


@collective
def checked_against(reference: Reference, model: Model, job: Job, staged: Path, work: Work) -> Check:
    checked = check(model, reference, job.texts, work)
    if job.tasks.names and checked.against is not reference.kind and checked.tasks_digest != job.tasks.digest:
        raise Refusal(f"Tasks are compared with {model.history.origin}, which was not found. Give it as --reference.")
    if not ranks.is_first():
        return checked
    return check_tasks(checked, model, reference.model, job.tasks, job.settings.check.log_samples, staged, work)


def verified(
    model: Model, target: Target, output: OutputOptions, manifest: Manifest, reference: Model, staged: Path
) -> Manifest:
    """The manifest, with what its program's size and its run show."""
    program = manifest.target
    assert program
    size = (staged / program.phone_file).stat().st_size / 1e6
    if output.megabytes and size > output.megabytes:
        return replace(manifest, failure=f"The file came to {size:.2f} MB, past --target-size. Try one a little lower.")
    if output.verifies:
        manifest = replace(manifest, verification=verify_program(model, target, staged, program, reference))
    add_alias(staged, program, output.program_alias)
    return manifest


@collective
@contextmanager
def opened_output(recipe: Recipe, model: Model | None) -> Iterator[tuple[Path, Work]]:
    """The output folder, which must be one that may be replaced, and the locked place where work for it is kept."""
    folder = collectives.broadcast(output_folder(recipe))
    if not destination.was_publishing(destination.workshop_path(folder) / "0"):  # if so, opening it mends the folder
        check_output(folder, recipe, model)
    with workshop(folder) as shop:
        yield folder, shop


def work_for(job: Job, shop: Work, device: torch.device) -> Work:
    """Each stage adds its own options to this key."""
    work = shop.part("model", code_digest(), input_digest(job.model), device.type, ranks.world())
    note("Going on from those steps of an earlier run that still hold." if work.folder.exists() else str(job.estimate))
    return work


def stage_text(job: Job, staged: Path) -> tuple[PhoneText, CompiledTemplate] | None:
    """Begin the bundle with its tokenizer. If there will be a program, try that and the template as a phone would."""
    shutil.rmtree(staged, ignore_errors=True)  # what a stopped run left half written
    staged.mkdir()
    target, tokenizer = job.settings.output.lowers_for, job.model.tokenizer
    if not (target and target.for_executorch and ranks.is_first()):
        tokenizer.save(staged)
        return None
    text = ship_tokenizer(tokenizer, staged, target.runner_settings(job.model.decoder))
    if not target.has_stock_runner(job.model.decoder):
        text = replace(text, own_runner_only=True, android_module=False, runner_mismatch=None)
    template = compile_template(tokenizer)
    return replace(text, chats_proved=template.chats, chat_limits=template.limits), template


@contextmanager
def explaining_stops() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise Refusal(f"The GPU ran out of memory. Free some, or try --effort quick.\n{RESUME}") from error
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(RESUME)
        raise


def explained(
    crash: HalfbyteError | None, manifest: Manifest, model: Model, settings: Settings, kept: Path
) -> HalfbyteError:
    """The error for a failed verdict, with what to try."""
    error, limit = crash or CheckFailed("\n".join(failures(manifest))), settings.check.max_kl
    if failed := model.history.failed_rows(limit):
        error.add_note(remedies.for_kl(model, settings.quantize.grids, failed))
    if model.history.failed_tasks:
        error.add_note(TASK_REMEDY)
    error.kept = kept
    error.add_note(f"The quantized checkpoint is kept in {kept / bundle.QUANTIZED}.")
    return error
