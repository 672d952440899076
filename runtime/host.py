"""Turns a loaded decoder into the engine that an `Execution` asks for."""

import torch

from runtime import ranks
from runtime.activations import are_rounded
from runtime.decoder import Decoder
from runtime.engine import EagerEngine
from runtime.execution import Execution
from runtime.layers import densify, quantized_weights, weighted
from runtime.packed import Packed, pack
from runtime.progress import note


def host_engine(decoder: Decoder, execution: Execution) -> EagerEngine:
    """The decoder is changed in place."""
    device, kernels, rounds = ranks.choose_device(execution.device), execution.kernels, are_rounded(decoder)
    gpu, parts = device.type == "cuda", 1 if rounds else ranks.world()
    if parts > 1:
        from torch.distributed.device_mesh import init_device_mesh

        from runtime.parallel import split

        split(decoder, init_device_mesh(device.type, (parts,)))
    elif ranks.world() > 1:
        note("This model rounds its activations, and split sums would round differently. Each rank runs all of it.")

    packs = kernels in ("auto", "packed") and not rounds and bool(quantized_weights(decoder))
    halves = kernels == "bfloat16" or (packs and gpu and torch.cuda.is_bf16_supported(including_emulation=False))
    dtype = torch.bfloat16 if halves else torch.float32
    if packs:  # converting codes at every call saves memory, but time only where it is fused
        pack(decoder, device, dtype, convert=kernels == "packed" or (gpu and execution.compile))
    else:
        for layer in weighted(decoder).values():
            densify(layer, dtype)
            layer.to(device)
        densify(decoder.to(device), dtype)

    if execution.compile:
        from runtime.compiled import CompiledEngine

        engine: EagerEngine = CompiledEngine(decoder)
    else:
        engine = EagerEngine(decoder)
    packed = any(isinstance(layer, Packed) for layer in decoder.modules())
    engine.label += f", with {'packed' if packed else str(dtype).removeprefix('torch.')} weights"
    engine.label += f" split over {parts} ranks" if parts > 1 else ""
    engine.ranks = parts
    if packed and not gpu:  # a CPU's packed kernels are bound by arithmetic, so a draft is far from free
        engine.draft_cost = max(engine.draft_cost, 0.35)
    return engine
