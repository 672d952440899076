"""The jobs of the commands, as functions. Options are the fields of `Recipe`."""

import tempfile
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from eval.metrics import Score, score
from eval.text import windows
from export import destination, pipeline
from export.calibration import user_documents
from export.recipe import Recipe
from export.reuse import prepare
from export.work import Work
from runtime import ranks
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.engine import EagerEngine
from runtime.errors import CheckFailed, HalfbyteError, Refusal
from runtime.layers import place
from runtime.model import Model, fork
from runtime.source import MetaFiles

__all__ = ["CheckFailed", "HalfbyteError", "MetaFiles", "Model", "Recipe", "Refusal", "Score"]
__all__ += ["evaluate", "load", "lower", "quantize", "save"]

AnyPath = str | PathLike[str]


def load(source: AnyPath | MetaFiles, max_seq_len: int | None = None) -> Model:
    """Open a float or quantized checkpoint."""
    return load_model(source if isinstance(source, MetaFiles) else str(source), max_seq_len)


def quantize(model: Model, recipe: Recipe | None = None) -> Model:
    """A quantized copy. The model's own context length is used, not the recipe's."""
    recipe, probe = recipe or Recipe(), windows(model.tokenizer, None, model.decoder.context, 1)[0]
    model = replace(model, decoder=fork(model.decoder))
    # The result's codes stay mapped from files that are gone by then, so the system may page them out.
    with ranks.joined(recipe.device) as device, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        place(model.decoder, device)
        return prepare(model, recipe, user_documents(recipe), probe, Work(Path(folder)))


def evaluate(
    model: Model, text: AnyPath | None = None, reference: Model | None = None, limit: int | None = None
) -> Score:
    """Perplexity on a text file, or on the built-in text; with a reference, also KL and top-1 agreement."""
    cut = windows(model.tokenizer, Path(text) if text else None, model.decoder.context, limit)
    expected = EagerEngine(reference.decoder) if reference else None
    return score(EagerEngine(model.decoder), cut, expected, len(model.tokenizer))


def save(model: Model, folder: AnyPath, save_format: str = "packed") -> Path:
    """Write a checkpoint to a new or empty folder."""
    Recipe(save_format=save_format)  # checks the name
    target = Path(folder).resolve()
    destination.check_replaceable(target)
    with destination.staging(target) as work:
        save_model(model, work, save_format)
        return destination.publish(work, target)


def lower(model: Model, folder: AnyPath, recipe: Recipe | None = None) -> dict[str, Any]:
    """Check a quantized model, compile it, verify it, and write its bundle. Returns the manifest."""
    if not model.is_quantized:
        raise Refusal("Only a quantized model can be lowered. Call quantize first.")
    recipe = replace(recipe or Recipe(), output_dir=Path(folder), model=model.origin or "a model in memory")
    return pipeline.export(recipe, replace(model, decoder=fork(model.decoder)))[1]
