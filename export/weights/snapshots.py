"""A solved module as tensors and plain values, which is how it goes to disk and to other ranks."""

from dataclasses import astuple
from typing import Any

from torch import nn

from export.precision import CPU
from runtime.model.layers import frozen, quantized_weights, weighted
from runtime.quantized.weights import Grid, QuantizedWeight

Snapshot = dict[str, Any]


def snapshot(module: nn.Module) -> Snapshot:
    """All its matrices must be quantized."""
    weights = {name: weight.to(CPU) for name, weight in quantized_weights(module).items()}
    return {
        "floats": {name: parameter.detach().cpu() for name, parameter in module.named_parameters()},
        "weights": {name: vars(w) | {"grid": astuple(w.grid)} for name, w in weights.items()},
    }


def restore(module: nn.Module, stored: Snapshot) -> None:
    """Into a module of the same structure. The codes stay where they are; norms and biases go to its device."""
    layers = weighted(module)
    for name, fields in stored["weights"].items():
        layers[name].quantize(QuantizedWeight(**fields | {"grid": Grid(*fields["grid"])}))
    for name, tensor in stored["floats"].items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, frozen(tensor.to(module.get_parameter(name).device, copy=True)))
