"""The whole job: checkpoint in, verified bundle out."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from eval.tasks import TaskRun
from eval.text import check_readable, windows
from export import budget, destination
from export.activations import cache_bits
from export.calibration import user_documents
from export.check import check, float_reference, require
from export.lowering import compile_files, verify_files
from export.plan import bits_per_weight
from export.recipe import Recipe
from export.rehearsal import rehearse
from export.report import write_report
from export.reuse import needs_solving, planned_grids, prepare
from export.tokens import ship_tokenizer
from export.work import Work, code_digest, model_digest, workshop
from runtime import bundle, ranks
from runtime.checkpoint.load import load_model, open_checkpoint
from runtime.checkpoint.save import save_model
from runtime.errors import CheckFailed, HalfbyteError, Refusal
from runtime.layers import grids_of, place, weighted
from runtime.model import Model
from runtime.progress import journal, note, stage
from runtime.source import canonical, to_json

Manifest = dict[str, Any]
RESUME = "The finished steps are kept. The same command goes on from them."


def export(recipe: Recipe, model: Model | None = None) -> tuple[Path, Manifest]:
    """Returns the bundle's folder and its manifest. Everything that can be refused is, before the work starts.

    Under torchrun, the first rank writes the bundle, and the others' manifests end with the check.
    """
    began = time.perf_counter()
    with ranks.joined(recipe.device) as device, journal() as times, ExitStack() as stack:
        with stage("Loading"):
            folder = ranks.from_first(output_folder(recipe))
            destination.check_replaceable(folder)
            documents = user_documents(recipe)
            tasks = TaskRun(recipe.tasks, recipe.include_path, recipe.limit, recipe.num_fewshot, recipe.batch_size)
            if tasks.names:
                tasks.load()
            if recipe.text:
                check_readable(recipe.text)
            shop = stack.enter_context(workshop(folder))
            model = model or load(recipe)
            place(model.decoder, device)
            text = windows(model.tokenizer, recipe.text, model.decoder.context, None if tasks.names else recipe.limit)
            grids = planned_grids(model, recipe)
            if target := recipe.target if recipe.lowers else None:
                rehearse(model, grids, target)
            estimate = budget.estimate(model.decoder, grids, recipe, needs_solving(model, recipe))
            budget.require(estimate, device, shop.folder)
            inputs = code_digest(), model_digest(model), recipe.solving, documents, device.type, ranks.world()
            work = shop.part("model", *inputs)
        note("Going on from the steps that an earlier run finished." if work.folder.exists() else str(estimate))

        stack.enter_context(explaining_stops())
        model = prepare(model, recipe, documents, text[0], work)
        tools = sorted(f"{each.name} {each.version}" for each in distributions()), os.environ.get("QNN_SDK_ROOT")
        steps = work.part("bundle", asdict(recipe), text, tools, shared=False)
        staged, manifest = steps.folder / "new", describe(model, recipe)
        if ranks.rank():
            manifest["check"] = check(model, text, tasks, work)
            ranks.wait()  # if the first rank is stopped, going on will take every rank's steps
            return folder, manifest
        steps.keep("saved", partial(save, model, recipe, staged))
        try:
            manifest["check"] = check(model, text, tasks, work)
            require(manifest["check"], recipe)
            if target:
                facts = steps.keep("compiled", partial(compile_files, model, target, staged, recipe.verify))
                manifest["target"] = facts | asdict(ship_tokenizer(model, staged, not recipe.has_prefill_graph))
                size = (staged / bundle.PHONE_PTE).stat().st_size / 1e6
                if recipe.target_size and size > recipe.target_size:
                    raise CheckFailed(f"The file came to {size:.2f} MB, past --target-size. Try one a little lower.")
                if recipe.output_name and (alias := f"{recipe.output_name.removesuffix('.pte')}.pte") != "model.pte":
                    shutil.copyfile(staged / bundle.PHONE_PTE, staged / alias)
                if recipe.verify:
                    verification = verify_files(model, target, staged, facts["backend"], float_reference(model)[1])
                    manifest["verification"] = asdict(verification)
                    for failure in verification.failures():
                        raise CheckFailed(failure)
        except HalfbyteError as error:
            kept = keep_unfinished(steps, folder, manifest | {"failure": str(error)})
            error.add_note(f"The quantized checkpoint is kept in {kept}.")
            if isinstance(error, CheckFailed):
                ranks.wait()
            raise
        manifest["seconds"] = times.seconds | {"Total": time.perf_counter() - began}
        sealed = seal(steps, folder, manifest)
        ranks.wait()
        return sealed


@contextmanager
def explaining_stops() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise Refusal(f"The GPU ran out of memory. Free some, or try --effort quick.\n{RESUME}") from error
    except (OSError, KeyboardInterrupt) as error:
        error.add_note(RESUME)
        raise


def load(recipe: Recipe) -> Model:
    checkpoint = open_checkpoint(recipe.model)
    if checkpoint.folder and bundle.is_bundle(checkpoint.folder):
        raise Refusal(f"{recipe.model} is a bundle. To lower it again, give --model {recipe.model}/{bundle.QUANTIZED}.")
    return load_model(recipe.model, recipe.max_seq_len, checkpoint)


def output_folder(recipe: Recipe) -> Path:
    if recipe.output_dir:
        return Path(recipe.output_dir).expanduser().resolve()
    source = Path(str(canonical(recipe.model)))
    name = source.stem if source.is_file() else source.name
    name = source.parent.name if name == bundle.QUANTIZED else f"{name}-{'-'.join(recipe.mode)}"
    return destination.unused(Path(name).resolve())


def save(model: Model, recipe: Recipe, staged: Path) -> None:
    with stage("Saving"):
        shutil.rmtree(staged, ignore_errors=True)  # what a stopped run left half written
        save_model(model, staged / bundle.QUANTIZED, recipe.save_format)
        if not recipe.lowers:
            model.tokenizer.save(staged)


def seal(steps: Work, folder: Path, manifest: Manifest) -> tuple[Path, Manifest]:
    """Move the staged files into place. The steps that wrote them are forgotten first."""
    write_report(staged := steps.folder / "new", manifest)
    manifest = bundle.write_manifest(staged, manifest)
    for step in ("compiled", "saved"):
        steps.drop(step)
    return destination.publish(staged, folder), manifest


def keep_unfinished(steps: Work, folder: Path, manifest: Manifest) -> Path:
    """Solving may have taken an hour. Keep its result, but not under the name of a good bundle."""
    steps.drop("compiled")
    for program in steps.folder.glob("new/*.pte"):
        program.unlink()
    return (
        seal(steps, destination.unused(folder.with_name(f"{folder.name}-unfinished")), manifest)[0] / bundle.QUANTIZED
    )


def describe(model: Model, recipe: Recipe) -> Manifest:
    shapes = [layer.shape for layer in weighted(model.decoder).values()]  # a tied head, the last, counts once
    return {
        "source": to_json(canonical(recipe.model)),
        "recipe": asdict(recipe),
        "context": model.decoder.context,
        "can_chat": model.tokenizer.can_chat,
        "stop_tokens": list(model.tokenizer.stop_ids),
        "solved": model.history,
        "weights": sum(rows * columns for rows, columns in shapes[: -1 if model.decoder.config.tied else None]),
        "bits_per_weight": bits_per_weight(model.decoder, grids_of(model.decoder)),
        "cache_bits": cache_bits(model),
    }
