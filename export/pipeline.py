"""The whole job: checkpoint in, verified bundle out."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from backends.qnn import encodings as qnn
from backends.qnn.lower import Compilation, build_program
from eval.text import windows
from export import destination, tokens
from export.activations import cache_bits, quantize_activations
from export.calibration import gather, user_documents
from export.check import check
from export.plan import bits_per_weight
from export.quantize import quantize
from export.recipe import Recipe
from export.userdata import Document
from export.verify import verify
from runtime import activations, bundle, defaults
from runtime.checkpoint import record
from runtime.checkpoint.load import check_context, load_config, load_model
from runtime.checkpoint.source import canonical, locate
from runtime.errors import HalfbyteError, Refusal
from runtime.layers import quantized_weights
from runtime.model import Model
from runtime.progress import journal, stage
from runtime.qnn.engine import QnnEngine
from runtime.qnn.sdk import library_folder
from runtime.tokenizer import load_tokenizer

Manifest = dict[str, Any]


def export(recipe: Recipe) -> tuple[Path, Manifest]:
    """Returns the bundle's folder and its manifest. Everything that can be refused is, before the work starts."""
    began = time.perf_counter()
    with journal() as times, ExitStack() as stack:
        with stage("Loading"):
            folder = output_folder(recipe)
            destination.check_replaceable(folder)
            if recipe.lowers:
                library_folder()
            documents, source = user_documents(recipe), locate(recipe.model, weights=False)
            if bundle.is_bundle(source):
                raise Refusal(
                    f"{recipe.model} is a bundle. To lower it again, give --model {source / bundle.QUANTIZED}."
                )
            config = load_config(source)
            context = (
                recipe.max_seq_len or record.calibrated_context(source) or min(defaults.CONTEXT, config.max_positions)
            )
            check_context(config, context)
            recipe.prefill(context)
            text = windows(load_tokenizer(source), recipe.text, context, recipe.limit)
            work = stack.enter_context(destination.staging(folder))
            model = load_model(recipe.model, context)

        model = reuse(model, recipe, documents) if model.is_quantized else quantize(model, recipe, documents, text[0])
        with stage("Saving"):
            from runtime.checkpoint.compressed import save_quantized

            save_quantized(model, work / bundle.QUANTIZED)
            model.tokenizer.save(work)
        manifest = describe(model, recipe)
        try:
            result = check(model, text)
            manifest["check"] = asdict(result)
            result.require(recipe)
            if recipe.lowers:
                lower(model, recipe, work, manifest)
        except (HalfbyteError, KeyboardInterrupt) as error:
            kept = keep_unfinished(work, folder, manifest)
            raise type(error)(f"{error}\nThe quantized checkpoint is kept in {kept / bundle.QUANTIZED}.") from error
        manifest["seconds"] = times.seconds | {"Total": time.perf_counter() - began}
        manifest = bundle.write_manifest(work, manifest)
        return destination.publish(work, folder), manifest


def output_folder(recipe: Recipe) -> Path:
    if recipe.output_dir:
        return Path(recipe.output_dir).expanduser().resolve()
    source = Path(canonical(recipe.model))
    name = source.parent.name if source.name == bundle.QUANTIZED else f"{source.name}-{'-'.join(recipe.mode)}"
    return destination.unused(Path(name).resolve())


def keep_unfinished(work: Path, folder: Path, manifest: Manifest) -> Path:
    """Solving may have taken an hour. Keep its result, but not under the name of a good bundle."""
    for program in work.glob("*.pte"):
        program.unlink()
    bundle.write_manifest(work, manifest)
    return destination.publish(work, destination.unused(folder.with_name(f"{folder.name}-unfinished")))


def reuse(model: Model, recipe: Recipe, documents: list[Document]) -> Model:
    """Keep a quantized checkpoint's weights. Its ranges are kept too, unless this target needs others."""
    if not recipe.scheme.backend:
        activations.clear(model.decoder)
        return model
    for name, weight in quantized_weights(model.decoder).items():
        if not qnn.runs(weight.grid, recipe.soc):
            raise Refusal(
                f"{name} is {weight.grid}, which {recipe.soc.model} cannot run. Quantize the float model again."
            )
    usable = (recipe.kv_bits,) if recipe.kv_bits else (8, 16) if recipe.soc.has_wide_matmul else (8,)
    if cache_bits(model) not in usable or documents:
        with stage("Activation ranges"):
            quantize_activations(model, gather(model, recipe, documents, 0), recipe)
    return model


def describe(model: Model, recipe: Recipe) -> Manifest:
    grids = {name: weight.grid for name, weight in quantized_weights(model.decoder).items()}
    return {
        "source": canonical(recipe.model),
        "recipe": asdict(recipe),
        "context": model.decoder.context,
        "stop_tokens": list(model.tokenizer.stop_ids),
        "solved": model.history,
        "bits_per_weight": bits_per_weight(model.decoder, grids),
        "cache_bits": cache_bits(model),
    }


def lower(model: Model, recipe: Recipe, work: Path, manifest: Manifest) -> None:
    """Compile and verify, adding each figure to the manifest as it becomes known."""
    soc, context = recipe.soc, model.decoder.context
    prefill = recipe.prefill(context)
    with ExitStack() as stack:
        with stage("Compiling"):
            program = build_program(model, prefill)
            phone = stack.enter_context(Compilation(program, soc.model, work / bundle.PHONE_PTE, soc.shares_weights))
            mismatch = tokens.native_mismatch(work, model.tokenizer)
            if recipe.verify:
                host = stack.enter_context(Compilation(program, soc.model, work / bundle.EMULATOR_PTE, False))
                host.wait()
            compiled = phone.wait()
        manifest["target"] = {
            "backend": "qnn",
            "soc": soc.model,
            "htp": soc.htp,
            "qnn_version": compiled.qnn_version,
            "executorch_version": version("executorch"),
            "prefill_len": prefill,
            "longest_prompt": context - prefill,
            "ops_sha256": program.fingerprint,
            "traffic": compiled.traffic,
            "runner_version": tokens.runner_version(model.tokenizer),
            "tokenizer_mismatch": mismatch,
        }
    if recipe.verify:
        with stage("Verifying on the emulator"), QnnEngine(work / bundle.EMULATOR_PTE) as engine:
            verification = verify(model, engine, prefill)
        manifest["verification"] = {"ran": bundle.EMULATOR_PTE, **asdict(verification)}
        verification.require()
