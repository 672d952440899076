"""Compiles a checked model, and verifies the result."""

import math
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backends import script
from backends.qnn.host.engine import QnnEngine
from backends.target import Target
from backends.xnnpack.engine import StockEngine, XnnpackEngine
from export.checks.program import TOLERANCE, Run, own_noise, verify
from runtime import bundle
from runtime.model.model import Model
from runtime.records.verification import Verification
from runtime.system.errors import HalfbyteError, Refusal
from runtime.system.heap import release_freed_memory
from runtime.system.progress import stage


def compile_files(model: Model, target: Target, folder: Path, for_host: bool) -> dict[str, Any]:
    """Returns the backend's part of the manifest's `target`."""
    with stage("Compiling"):
        release_freed_memory()
        for leftover in folder.glob(".*/"):  # the scratch folders of a run that was killed
            shutil.rmtree(leftover)
        facts = target.lower(model, folder, for_host)
        written = bundle.sha256(folder / bundle.PHONE_PTE)
        return facts | {"executorch_version": version("executorch"), "pte_sha256": written}


def verify_files(
    model: Model,
    target: Target,
    folder: Path,
    backend: str,
    reference: Model | None,
    facts: Mapping[str, Any] | None = None,
) -> Verification:
    """The findings, whether or not they pass. `facts` are what `compile_files` returned.

    The float `reference`, if there is one, only adds its perplexity.
    """
    ran, facts = bundle.host_file(backend), facts or {}
    with stage("Verifying"), ExitStack() as stack:
        release_freed_memory()
        digests = {path.name: bundle.sha256(path) for path in sorted(folder.glob("*.pte"))}
        not_run = Verification(ran, {}, math.nan, TOLERANCE, sha256=digests)
        written = facts.get("pte_sha256") or digests.get(bundle.PHONE_PTE)
        if not written or digests.get(bundle.PHONE_PTE) != written:  # before it is loaded, which might crash
            return replace(not_run, damage=f"{bundle.PHONE_PTE} changed after it was compiled. Export again.")
        try:
            emulator = stack.enter_context(QnnEngine(folder / ran)) if backend == "qnn" else None
            runs = emulator_runs(model, emulator) if emulator else cpu_runs(model, folder / ran)
            calls = [call for run in runs for call in run.calls]
            text = script.script_text(model.tokenizer, model.decoder.context, calls)
            found = replace(verify(model, runs, text, ran, reference), sha256=digests)
        except Refusal:
            raise
        except HalfbyteError as error:
            return replace(not_run, damage=f"{ran} could not be run. {error}")
        if emulator:
            found = with_phone_file(found, emulator, folder, target, facts)
    if not found.mismatches():
        return found
    with stage("Finding the cause"):
        spans = [(call.start, call.end) for call in calls]
        return replace(found, cause=own_noise(model, found, runs, text) or target.locate(model, text, spans))


def emulator_runs(model: Model, emulator: QnnEngine) -> list[Run]:
    decoder, chunk = model.decoder, emulator.chunk
    calls = script.inplace_script(decoder) if chunk == 1 else script.concat_script(decoder, chunk)
    return [Run(lambda: emulator, calls)]


def cpu_runs(model: Model, path: Path) -> list[Run]:
    """Each of XNNPACK's methods has a cache of its own."""
    return [
        Run(partial(StockEngine, path), script.forward_script(model.decoder)),
        Run(partial(XnnpackEngine, path), script.forward_from_script(model.decoder)),
    ]


def with_phone_file(
    found: Verification, emulator: QnnEngine, folder: Path, target: Target, facts: Mapping[str, Any]
) -> Verification:
    """Adds what the phone's file shares with the one that the emulator ran."""
    identical = found.sha256[bundle.PHONE_PTE] == found.sha256[found.ran]
    try:
        twin = emulator.compare(folder / bundle.PHONE_PTE, target.name, facts.get("context_sha256"), identical)
    except HalfbyteError as error:
        return replace(found, damage=f"{bundle.PHONE_PTE} is not the program that was verified. {error}")
    return replace(found, twin=twin)
