"""Times decoding with packed weights beside bfloat16 in one run, against what the memory's bandwidth allows.

    python -m benchmarks.packed --shape llama-3-8b --compile

The weights are random, in the shapes of a real model. The head and the embedding are int8, as an export leaves them.
With --torchao, each quantized mode is timed again with the blocks' layers on torchao's tensors.
"""

import argparse
import gc
import statistics
import time

import torch

from benchmarks.shapes import SHAPES, settings
from export.solvers import rtn
from runtime.engines.execution import Execution
from runtime.engines.pytorch.host import host_engine
from runtime.model.config import parse_config
from runtime.model.decoder import Decoder
from runtime.model.layers import frozen, weighted
from runtime.quantized.weights import Grid
from runtime.system.heap import tune_allocators
from runtime.system.ranks import choose_device

MODES = {  # the blocks' grid, and --kernels; the first is the baseline
    "bf16": (None, "bfloat16"),
    "int4": (Grid(4), "packed"),
    "int4-g64-zeros": (Grid(4, 64, symmetric=False), "packed"),
    "int8": (Grid(8), "packed"),
    "fp8": (Grid(8, floating=True), "packed"),
    "float32": (None, "float32"),
}
CONTEXT, PROMPT, STEPS = 1024, 512, 64


def random_decoder(shape, grid, device):
    config = parse_config(settings(shape))
    with torch.device("meta"):
        decoder = Decoder(config, CONTEXT)
    for name, layer in weighted(decoder).items():
        matrix = torch.randn(layer.shape, device=device).mul_(layer.shape[1] ** -0.5)
        if grid:
            layer.quantize(rtn.solve(matrix, grid if name.startswith("layers.") else Grid(8)))
        else:
            layer.assign(matrix.bfloat16())
    for part in decoder.modules():
        if getattr(part, "weight", None) is not None and part.weight.is_meta:
            part.weight = frozen(torch.ones(part.weight.shape))
    return decoder


def onto_torchao(decoder, device):
    from benchmarks.packed.torchao_layers import TorchaoLinear

    for name, layer in weighted(decoder.layers).items():
        decoder.layers.set_submodule(name, TorchaoLinear(layer.quantized.to(device)))


def seconds(work, device, count):
    """The median of this many calls, after one that is not timed."""
    times = []
    for _ in range(count + 1):
        began = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def bandwidth(device):
    """Bytes a second: the better of reading a large tensor, and copying it."""
    source, target = torch.ones(2, 2**29 if device.type == "cuda" else 2**26, device=device)
    return source.nbytes / min(seconds(source.sum, device, 9), seconds(lambda: target.copy_(source), device, 9) / 2)


def stored_bytes(tensor):
    """One of torchao's tensors reports the size of the floats that it stands for."""
    parts = [getattr(tensor, name) for name in getattr(tensor, "tensor_data_names", ())]
    return sum(part.nbytes for part in parts or [tensor])


def step_bytes(decoder):
    """Of the weights that every decode step must read."""
    total = 0
    for part in [*decoder.layers.modules(), decoder.lm_head]:
        held = dict([*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)])
        unread = ("codes", "steps", "zeros") if "nibbles" in held else ()  # kept for prompts
        total += sum(stored_bytes(tensor) for name, tensor in held.items() if name not in unread)
    return total


def measure(mode, on_torchao, args, device):
    """Prefill and decode tokens a second, bytes a step, and the seconds that the first step took."""
    grid, kernels = MODES[mode]
    decoder = random_decoder(args.shape, grid, device)
    if on_torchao:
        onto_torchao(decoder, device)
    with host_engine(decoder, Execution(args.device, kernels, args.compile)) as engine:
        prefill = seconds(lambda: (engine.rewind(), engine.read(range(PROMPT))), device, 3)
        began = time.perf_counter()
        engine.feed([0])
        first = time.perf_counter() - began
        step = seconds(lambda: engine.feed([0]).argmax().item(), device, STEPS)
    return PROMPT / prefill, 1 / step, step_bytes(decoder), first


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES), help="the first is the baseline")
    parser.add_argument("--device")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--torchao", action="store_true")
    args = parser.parse_args()
    tune_allocators()
    device = choose_device(args.device)
    limit, baseline = bandwidth(device), None
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.shape} on {name}, torch {torch.__version__}, {limit / 1e9:.0f} GB/s measured\n")
    print("| mode | GB a step | decode tokens/s | ratio | limit | of the limit | prefill tokens/s | first step |")
    print("| --- " * 8 + "|")
    runs = []
    for mode in args.modes:
        runs.append((mode, mode, False))
        if args.torchao and MODES[mode][0]:
            runs.append((f"{mode} on torchao", mode, True))
    for label, mode, on_torchao in runs:
        prefill, decode, size, first = measure(mode, on_torchao, args, device)
        baseline = baseline or decode
        print(
            f"| {label} | {size / 1e9:.2f} | {decode:.1f} | {decode / baseline:.2f} | {limit / size:.0f} "
            f"| {decode * size / limit:.0%} | {prefill:.0f} | {first:.1f} s |",
            flush=True,
        )
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
