"""The jobs of the commands, as functions. Options are the fields of `Recipe`."""

import tempfile
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from eval.comparison import check_comparable
from eval.metrics import score
from eval.text import windows
from export import fleet, pipeline
from export.preflight import preflight
from export.recipe.for_fleet import programs_for
from export.recipe.options import Recipe
from export.workspace import destination
from export.workspace.steps import Work
from runtime.checkpoint.load import load_model
from runtime.checkpoint.save import save_model
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.model import Model
from runtime.records.scores import Score
from runtime.source import Adapted, MetaFiles
from runtime.system import ranks
from runtime.system.errors import CheckFailed, HalfbyteError, Refusal
from runtime.system.marks import collective

__all__ = ["CheckFailed", "HalfbyteError", "MetaFiles", "Model", "Recipe", "Refusal", "Score", "TargetMissed"]
__all__ += ["Adapted", "evaluate", "load", "lower", "quantize", "save"]

AnyPath = str | PathLike[str]
IN_MEMORY = "a model in memory"


class TargetMissed(CheckFailed):
    def __init__(self, model: Model) -> None:
        super().__init__(model.history.missed_target)
        self.model = model


def load(source: AnyPath | MetaFiles | Adapted, max_seq_len: int | None = None) -> Model:
    """Open a float or quantized checkpoint, or the checkpoint of a bundle."""
    return load_model(source if isinstance(source, MetaFiles | Adapted) else str(source), max_seq_len)


@collective
def quantize(model: Model, recipe: Recipe | None = None) -> Model:
    """A quantized copy. If a mixed-precision target is missed, the error's `model` is the nearest that was found."""
    recipe = recipe or Recipe()
    if recipe.is_fleet:
        recipe = replace(recipe, soc_model=next(iter(programs_for(recipe))))
    recipe = replace(recipe, model=model.source or IN_MEMORY, eval_only=True, save_format="packed")
    # The result's codes stay mapped from files that are gone by then, so the system may page them out.
    with ranks.joined(recipe.device) as device, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        job = preflight(recipe, model, device, Path(folder))
        quantized = pipeline.quantized(job, Work(Path(folder)))
    if quantized.history.missed_target:
        raise TargetMissed(quantized)
    return quantized


@collective
def evaluate(
    model: Model, text: AnyPath | None = None, reference: Model | None = None, limit: int | None = None
) -> Score:
    """Perplexity on a text file, or on the built-in text; with a reference, also KL and top-1 agreement."""
    if reference:
        check_comparable(model.tokenizer, reference.tokenizer)
    cut = windows(model.tokenizer, Path(text) if text else None, model.decoder.context, limit)
    expected = EagerEngine(reference.decoder) if reference else None
    return score(EagerEngine(model.decoder), cut, expected, len(model.tokenizer))


def save(model: Model, folder: AnyPath, save_format: str = "packed") -> Path:
    """Write a checkpoint to a new or empty folder."""
    Recipe(save_format=save_format)  # checks the name
    target = Path(folder).expanduser().resolve()
    destination.check_replaceable(target, bundles=False)
    with destination.staging(target) as staged:
        save_model(model, staged, save_format)
        return destination.publish(staged, target, staged.parent, bundles=False)


@collective
def lower(model: Model, folder: AnyPath, recipe: Recipe | None = None) -> dict[str, Any]:
    """Check a quantized model, compile it, verify it, and write its bundle. Returns the manifest, or a fleet's."""
    if not model.is_quantized:
        raise Refusal("Only a quantized model can be lowered. Call quantize first.")
    recipe = replace(recipe or Recipe(), output_dir=Path(folder), model=model.source or IN_MEMORY)
    return (fleet.export(recipe, model) if recipe.is_fleet else pipeline.export(recipe, model))[1]
