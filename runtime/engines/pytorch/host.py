"""Turns a loaded decoder into the engine that an `Execution` asks for."""

import torch

from runtime.engines.execution import EXACT, Execution
from runtime.engines.pytorch.eager import EagerEngine
from runtime.engines.pytorch.packed import Packed, as_floats, pack
from runtime.model.activations import are_rounded
from runtime.model.decoder import Decoder
from runtime.model.layers import dense_bytes, quantized_weights
from runtime.system import ranks
from runtime.system.marks import collective
from runtime.system.progress import note


def is_roomy(decoder: Decoder, device: torch.device) -> bool:
    """Whether the weights in bfloat16 would leave half of the GPU's free memory."""
    free, _ = torch.cuda.mem_get_info(device)
    return dense_bytes(decoder, torch.bfloat16) < free / 2


def load_onto(decoder: Decoder, device: torch.device, execution: Execution) -> None:
    kernels, gpu = execution.kernels, device.type == "cuda"
    if kernels in ("auto", "packed") and not quantized_weights(decoder):
        kernels = "float32"
    elif kernels == "auto" and gpu and not execution.compile and is_roomy(decoder, device):
        kernels = "bfloat16"  # an eager step waits for Python, not for memory, and a packed layer makes more calls
    if kernels in ("float32", "bfloat16"):
        as_floats(decoder, device, getattr(torch, kernels))
    else:  # a CPU takes longer to convert codes at every call than to read floats
        pack(decoder, device, torch.bfloat16 if gpu else torch.float32, convert=gpu or kernels == "packed")


@collective
def host_engine(decoder: Decoder, execution: Execution) -> EagerEngine:
    """The decoder is changed in place."""
    device, rounds = ranks.choose_device(execution.device), are_rounded(decoder)
    parts = 1 if rounds else ranks.world()
    if parts > 1:
        from torch.distributed.device_mesh import init_device_mesh

        from runtime.engines.pytorch.tensor_parallel import split

        split(decoder, init_device_mesh(device.type, (parts,)))
    elif ranks.world() > 1:
        note("This model rounds its activations, and split sums would round differently. Each rank runs all of it.")

    load_onto(decoder, device, EXACT if rounds else execution)
    if execution.compile:
        from runtime.engines.pytorch.compiled import CompiledEngine

        engine: EagerEngine = CompiledEngine(decoder)
    else:
        engine = EagerEngine(decoder)
    packed = any(isinstance(layer, Packed) for layer in decoder.modules())
    engine.label += f", with {'packed' if packed else str(decoder.norm.weight.dtype).removeprefix('torch.')} weights"
    engine.label += f" split over {parts} ranks" if parts > 1 else ""
    engine.ranks = parts
    if packed and device.type == "cpu":  # a CPU's packed kernels are bound by arithmetic, so a draft is far from free
        engine.draft_cost = max(engine.draft_cost, 0.35)
    return engine
