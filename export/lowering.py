"""Compiles a checked model for its target, and verifies the result."""

import math
import os
import shutil
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from backends.target import Target
from export.checks.program import TOLERANCE, own_noise, script_text, verify
from export.checks.program_text import verify_text
from export.workspace.steps import Work
from runtime import bundle
from runtime.checkpoint.digests import model_digest
from runtime.model.model import Model
from runtime.records.program import Program
from runtime.records.serialization import to_json
from runtime.records.verification import Verification
from runtime.system.errors import HalfbyteError, Refusal
from runtime.system.heap import release_freed_memory
from runtime.system.privacy import without_folders
from runtime.system.progress import stage


def compile_program(model: Model, target: Target, folder: Path, for_host: bool, work: Work) -> Program:
    """Put the program's files in `folder`. Those of an earlier run are taken, if it had the same model and tools."""

    def compile_into(scratch: Path) -> dict[str, object]:
        with stage("Compiling"):
            release_freed_memory()
            return to_json(target.lower(model, scratch, for_host))

    packages = sorted(f"{each.name} {each.version}" for each in distributions())
    sdks = sorted((name, value) for name, value in os.environ.items() if name.endswith("_SDK_ROOT"))
    steps = work.part("program", model_digest(model), target, for_host, packages, sdks, shared=False)
    return bundle.read_program(steps.keep_files("compiled", compile_into, folder))


def verify_program(
    model: Model, target: Target, folder: Path, program: Program, reference: Model | None
) -> Verification:
    """The findings, whether or not they pass. The `reference`, if there is one, only adds its perplexity."""
    ran, ships = program.host_file, program.phone_file
    with stage("Verifying"):
        release_freed_memory()
        digests = {name: bundle.sha256(folder / name) for name in sorted({ran, ships})}
        not_run = Verification(ran, {}, math.nan, TOLERANCE, sha256=digests, phone_file=ships)
        if digests[ships] != program.file_sha256:  # before it is loaded, which might crash
            return replace(not_run, damage=f"{ships} changed after it was compiled. Export again.")
        if missing := target.missing_runtime():
            return replace(not_run, top1=0.0, tokens=0, missing_runtime=missing)
        try:
            with target.trial(model, folder, program) as trial:
                calls = [call for run in trial.runs for call in run.calls]
                text = script_text(model.tokenizer, model.decoder.context, calls)
                found = replace(verify(model, trial.runs, text, ran, reference), sha256=digests, phone_file=ships)
                if trial.read_text:
                    found = replace(found, text=verify_text(model.tokenizer, trial.read_text))
                if trial.compare_twin:
                    try:
                        found = replace(found, twin=trial.compare_twin(digests[ships] == digests[ran]))
                    except HalfbyteError as error:
                        cause = without_folders(str(error))
                        found = replace(found, damage=f"{ships} is not the program that was verified. {cause}")
        except Refusal:
            raise
        except HalfbyteError as error:
            return replace(not_run, damage=f"{ran} could not be run. {without_folders(str(error))}")
    if not found.mismatches():
        return found
    with stage("Finding the cause"):
        spans = [(call.start, call.end) for call in calls]
        return replace(found, cause=own_noise(model, found, trial.runs, text) or target.locate(model, text, spans))


def add_alias(folder: Path, program: Program, name: str | None) -> None:
    """A second name for the phone's file, with that file's own suffix."""
    suffix = Path(program.phone_file).suffix
    if name and (alias := name.removesuffix(suffix) + suffix) != program.phone_file:
        shutil.copyfile(folder / program.phone_file, folder / alias)
