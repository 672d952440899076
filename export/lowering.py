"""Compiles a checked model, and verifies the result."""

import shutil
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backends.target import Target
from export.verify import TOLERANCE, own_noise, script, verify
from runtime import bundle
from runtime.heap import release_freed_memory
from runtime.model import Model
from runtime.programs import open_program
from runtime.progress import stage
from runtime.verification import Verification


def compile_files(model: Model, target: Target, folder: Path, for_host: bool) -> dict[str, Any]:
    """Returns the backend's part of the manifest's `target`."""
    with stage("Compiling"):
        release_freed_memory()
        for leftover in folder.glob(".*/"):  # the scratch folders of a run that was killed
            shutil.rmtree(leftover)
        return target.lower(model, folder, for_host) | {"executorch_version": version("executorch")}


def verify_files(model: Model, target: Target, folder: Path, backend: str, reference: Model | None) -> Verification:
    """The figures, whether or not they pass. The float `reference`, if there is one, only adds its perplexity."""
    ran, (text, calls) = bundle.host_file(backend), script(model, target.chunk(model.decoder.context))
    with stage("Verifying"):
        release_freed_memory()
        with open_program(folder / ran, backend, as_on_phone=True) as engine:
            found = verify(model, engine, text, calls, reference)
    cause = None
    if found.failed:
        with stage("Finding the cause"):
            spans = [span for part in calls.values() for span in part]
            cause = own_noise(model, found, text, calls) or target.locate(model, text, spans)
    return Verification(ran, found.kl, found.top1, TOLERANCE, found.tokens, found.perplexity, cause)
