"""Builds the backend's graphs before any weight is solved, so that a model which cannot be lowered is refused early."""

from backends.target import Target
from export.plan import Plan
from runtime.model import Model


def rehearse(model: Model, grids: Plan, target: Target) -> None:
    target.require(model.decoder, grids)
