"""Compiles a checked model, and verifies the result."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backends.target import Target
from export import tokens
from export.check import float_reference
from export.recipe import Recipe
from export.verify import own_noise, script, verify
from runtime import bundle
from runtime.errors import CheckFailed
from runtime.heap import release_freed_memory
from runtime.model import Model
from runtime.programs import open_program
from runtime.progress import stage


def compile_files(model: Model, target: Target, recipe: Recipe, folder: Path) -> dict[str, Any]:
    """Returns the manifest's `target`."""
    with stage("Compiling"), ThreadPoolExecutor() as pool:
        release_freed_memory()
        for leftover in folder.glob(".*/"):  # the scratch folders of a run that was killed
            shutil.rmtree(leftover)
        mismatch = pool.submit(tokens.native_mismatch, folder, model.tokenizer)
        facts = target.lower(model, folder, recipe.verify) | {
            "executorch_version": version("executorch"),
            "runner_version": tokens.runner_version(model.tokenizer),
            "tokenizer_file": tokens.native_file(model.tokenizer),
            "tokenizer_mismatch": mismatch.result(),
        }
    size = (folder / bundle.PHONE_PTE).stat().st_size / 1e6
    if recipe.target_size and size > recipe.target_size:
        raise CheckFailed(f"The file came to {size:.2f} MB, past --target-size. Try one a little lower.")
    if recipe.output_name and (alias := f"{recipe.output_name.removesuffix('.pte')}.pte") != bundle.PHONE_PTE:
        shutil.copyfile(folder / bundle.PHONE_PTE, folder / alias)
    return facts


def verify_files(model: Model, target: Target, folder: Path, manifest: dict[str, Any]) -> None:
    """Adds the figures to the manifest, whether or not they pass."""
    ran, (text, calls) = bundle.host_file(manifest), script(model, target.chunk(model.decoder.context))
    with stage("Verifying"):
        release_freed_memory()
        with open_program(folder / ran, manifest, as_on_phone=True) as engine:
            verification = verify(model, engine, text, calls, float_reference(model)[1])
    manifest["verification"] = {"ran": ran, **asdict(verification)}
    if verification.failed:
        with stage("Finding the cause"):
            spans = [span for part in calls.values() for span in part]
            cause = own_noise(model, verification, text, calls) or target.locate(model, text, spans)
        manifest["verification"]["cause"] = cause
        verification.require(cause)
