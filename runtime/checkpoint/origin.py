"""Finds the checkpoint that a quantized model was made from, and makes sure that it is the same one."""

from contextlib import suppress
from dataclasses import replace

from runtime.checkpoint import whereabouts
from runtime.checkpoint.digests import weights_digest
from runtime.checkpoint.load import load_model
from runtime.model.model import Model
from runtime.source import Source, canonical
from runtime.system.errors import Refusal


def same_architecture(model: Model, other: Model) -> bool:
    first, second = (replace(each.decoder.config, tied=False, max_positions=0) for each in (model, other))
    return first == second


def is_origin(model: Model, candidate: Model) -> bool:
    """Where the origin's digest is unknown, any checkpoint of its architecture that we did not quantize may be it."""
    if not (same_architecture(model, candidate) and model.tokenizer.has_vocabulary_of(candidate.tokenizer)):
        return False
    if known := model.history.origin.weights_digest:
        return weights_digest(candidate.decoder) == known
    return candidate.history.mode is None


def load_origin(model: Model) -> Model | None:
    """The origin, read afresh. None if it is in none of the places where it has been."""
    for place in model.origin_places:
        with suppress(Refusal):
            if is_origin(model, candidate := load_model(place, model.decoder.context)):
                whereabouts.remember(model.history.origin, place)
                return candidate
    return None


def load_reference(model: Model, source: Source) -> Model:
    """The float model that the user says this one comes from. That is taken on trust only where it cannot be known."""
    origin, candidate = model.history.origin, load_model(source, model.decoder.context)
    if candidate.is_quantized:
        raise Refusal(f"--reference {source} is quantized. Give the float model.")
    if not same_architecture(model, candidate):
        raise Refusal(f"--reference {source} has another architecture. Give the float model of {origin}.")
    if not model.tokenizer.has_vocabulary_of(candidate.tokenizer):
        raise Refusal(f"--reference {source} has another vocabulary. One of the two has the wrong tokenizer files.")
    if origin.is_float:
        if not is_origin(model, candidate):
            raise Refusal(
                f"--reference {source} has other weights than {origin} had when this checkpoint was made from it.\n"
                "Give that model, drop --reference, or export this one as --model."
            )
        whereabouts.remember(origin, canonical(source))
    return candidate
