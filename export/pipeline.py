"""The whole job: checkpoint in, verified bundle out."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backends.target import Target
from eval.tasks import TaskRun
from eval.text import windows
from export import destination, tokens
from export.activations import cache_bits
from export.calibration import user_documents
from export.check import check
from export.plan import bits_per_weight
from export.recipe import Recipe
from export.reuse import planned_grids, prepare
from export.verify import script, verify
from runtime import bundle
from runtime.checkpoint.load import load_model, open_checkpoint
from runtime.errors import CheckFailed, Refusal
from runtime.files import read_text
from runtime.heap import release_freed_memory
from runtime.layers import grids_of
from runtime.model import Model
from runtime.programs import open_program
from runtime.progress import journal, stage
from runtime.source import canonical, to_json

Manifest = dict[str, Any]


def export(recipe: Recipe, model: Model | None = None) -> tuple[Path, Manifest]:
    """Returns the bundle's folder and its manifest. Everything that can be refused is, before the work starts."""
    began = time.perf_counter()
    with journal() as times, ExitStack() as stack:
        with stage("Loading"):
            folder = output_folder(recipe)
            destination.check_replaceable(folder)
            documents = user_documents(recipe)
            tasks = TaskRun(recipe.tasks, recipe.include_path, recipe.limit, recipe.num_fewshot, recipe.batch_size)
            if tasks.names:
                tasks.load()
            if recipe.text:
                read_text(recipe.text)
            work = stack.enter_context(destination.staging(folder))
            model = model or load(recipe)
            if target := recipe.target if recipe.lowers else None:
                target.require(model.decoder, planned_grids(model, recipe))
            text = windows(model.tokenizer, recipe.text, model.decoder.context, None if tasks.names else recipe.limit)

        model = prepare(model, recipe, documents, text[0])
        with stage("Saving"):
            from runtime.checkpoint.save import save_model

            save_model(model, work / bundle.QUANTIZED, recipe.save_format)
            model.tokenizer.save(work)
        manifest = describe(model, recipe)
        try:
            result = check(model, text, tasks)
            manifest["check"] = asdict(result)
            result.require(recipe)
            if target:
                lower(model, target, recipe, work, manifest)
        except BaseException as error:
            kept = keep_unfinished(work, folder, manifest)
            error.add_note(f"The quantized checkpoint is kept in {kept / bundle.QUANTIZED}.")
            raise
        manifest["seconds"] = times.seconds | {"Total": time.perf_counter() - began}
        manifest = bundle.write_manifest(work, manifest)
        return destination.publish(work, folder), manifest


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


def keep_unfinished(work: Path, folder: Path, manifest: Manifest) -> Path:
    """Solving may have taken an hour. Keep its result, but not under the name of a good bundle."""
    for program in work.glob("*.pte"):
        program.unlink()
    bundle.write_manifest(work, manifest)
    return destination.publish(work, destination.unused(folder.with_name(f"{folder.name}-unfinished")))


def describe(model: Model, recipe: Recipe) -> Manifest:
    return {
        "source": to_json(canonical(recipe.model)),
        "recipe": asdict(recipe),
        "context": model.decoder.context,
        "stop_tokens": list(model.tokenizer.stop_ids),
        "solved": model.history,
        "bits_per_weight": bits_per_weight(model.decoder, grids_of(model.decoder)),
        "cache_bits": cache_bits(model),
    }


def lower(model: Model, target: Target, recipe: Recipe, work: Path, manifest: Manifest) -> None:
    """Compile and verify, adding each figure to the manifest as it becomes known."""
    with stage("Compiling"), ThreadPoolExecutor() as pool:
        release_freed_memory()
        mismatch = pool.submit(tokens.native_mismatch, work, model.tokenizer)
        manifest["target"] = target.lower(model, work, recipe.verify) | {
            "executorch_version": version("executorch"),
            "runner_version": tokens.runner_version(model.tokenizer),
            "tokenizer_file": tokens.native_file(model.tokenizer),
            "tokenizer_mismatch": mismatch.result(),
        }
    size = (work / bundle.PHONE_PTE).stat().st_size / 1e6
    if recipe.target_size and size > recipe.target_size:
        raise CheckFailed(f"The file came to {size:.2f} MB, past --target-size. Try one a little lower.")
    if recipe.output_name and (alias := f"{recipe.output_name.removesuffix('.pte')}.pte") != bundle.PHONE_PTE:
        shutil.copyfile(work / bundle.PHONE_PTE, work / alias)
    if not recipe.verify:
        return
    ran = bundle.host_file(manifest)
    text, calls = script(model, target.chunk(model.decoder.context))
    with stage("Verifying"), open_program(work / ran, manifest) as engine:
        verification = verify(model, engine, text, calls)
    manifest["verification"] = {"ran": ran, **asdict(verification)}
    if verification.failed:
        with stage("Finding the cause"):
            cause = target.locate(model, text, [span for spans in calls.values() for span in spans])
        manifest["verification"]["cause"] = cause
        verification.require(cause)
