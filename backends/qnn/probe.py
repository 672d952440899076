"""Finds the first layer at which the emulator and the eager model part."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from backends.qnn.host.engine import QnnEngine
from backends.qnn.lower import compile_program
from backends.qnn.methods import Methods
from backends.qnn.socs import Soc
from backends.target import Calls
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.decoder import Decoder
from runtime.model.hooks import watching
from runtime.model.model import Model
from runtime.quantized.taps import taps

SOUND = 0.03  # the most that rounding alone moves one step's result, as a share of its length


def places(decoder: Decoder) -> dict[str, str]:
    """Taps, in the order that a token passes them, and what ends at each."""
    found = {"embed_tokens.out": "the embedding"}
    for index, block in enumerate(decoder.blocks):
        for config, branch in zip(block.config.branches, block.branches, strict=True):
            found[f"layers.{index}.{config.names.total}"] = f"layer {index}'s {branch.mixer.label}"
    return found | {"norm.out": "the last norm"}


def first_divergence(model: Model, program: Methods, soc: Soc, tokens: list[int], calls: Calls) -> str:
    """Compile the same ops with those taps as outputs. Eager then starts each step from the emulator's own values."""
    named, all_taps = places(model.decoder), taps(model.decoder)
    graphs = {
        method: replace(graph, outputs=[*graph.outputs, *(graph.taps[name] for name in named)])
        for method, graph in program.graphs.items()
    }
    errors = dict.fromkeys([*named.values(), "the head"], 0.0)

    def compare(place: str, compiled: Tensor, eager_values: Tensor) -> Tensor:
        error = (
            ((compiled.to(eager_values.device) - eager_values).norm(dim=-1) / eager_values.norm(dim=-1)).mean().item()
        )
        errors[place] = max(errors[place], error)
        return compiled.to(eager_values.device)

    eager, vocabulary = EagerEngine(model.decoder), len(model.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "probed.pte"
        compile_program(replace(program, graphs=graphs), soc.model, path)
        with QnnEngine(path) as engine:
            for start, end in calls:
                eager.take_in(tokens[eager.position : start])  # what the calls leave out
                eager.rewind(start)
                engine.seek(start, eager)
                logits, watchers = engine.feed(tokens[start:end]), {}
                for (name, place), codes in zip(named.items(), engine.probes, strict=True):
                    encoding = all_taps[name].encoding
                    assert encoding
                    values = (torch.from_numpy(codes.astype(np.float32)) - encoding.zero) * encoding.scale
                    watchers[all_taps[name]] = partial(compare, place, values)
                with watching(watchers):
                    expected = eager.feed(tokens[start:end])
                compare("the head", logits[:, :vocabulary], expected[:, :vocabulary])
    for place, error in errors.items():
        if error > SOUND:
            return f"They first part in {place}, by {error:.1%}."
    place = max(errors, key=errors.__getitem__)
    return f"No one step is at fault; they differ most in {place}, by {errors[place]:.1%}."
