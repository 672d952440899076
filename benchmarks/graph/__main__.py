"""The HTP compiler's estimate of each method's cycles and bytes, beside the peer's and the floor that the weights set.

    python -m benchmarks.graph OUT/quantized [--peer "COMMAND"]
    python -m benchmarks.graph --shape llama-3.2-1b --layers 2 --context 4096

The estimate is for a chip that is no phone's but has the HTP of one, so use it for ratios. COMMAND exports the same
model, and ends with a line of JSON whose "graphs" holds QNN's profile events for its decode and prefill graphs.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from backends.ir.graph import Graph, Tensor
from backends.qnn.contract import DECODE, PREFILL, TREE_WIDTH, Shape
from backends.qnn.cycles import ESTIMATE
from backends.qnn.lower import Compiler
from backends.qnn.methods import Methods
from backends.qnn.socs import find_soc
from backends.qnn.target import QnnTarget
from benchmarks import shapes
from export import api
from runtime.checkpoint.load import load_model
from runtime.cli import terminal


def random_model(args, folder):
    source = shapes.write_checkpoint(args.shape, folder / "float", "cpu", args.layers, args.vocabulary)
    recipe = api.Recipe(quantization_mode=f"{args.scheme}-rtn", effort="none", max_seq_len=args.context, kv_bits=8)
    return api.quantize(api.load(source, args.context), recipe)


def weights_alone(graph):
    """Its convolutions, with nothing between them."""
    inputs, ops = {}, []
    for op in graph.ops:
        if op.kind == "Conv2d":
            x = op.inputs[0]
            inputs.setdefault(x, Tensor(x.name, x.shape, x.quantization))
            ops.append(replace(op, inputs=[inputs[x], *op.inputs[1:]], stage=0))
    return Graph(list(inputs.values()), [op.output for op in ops], ops)


def call_cost(costs, position, count):
    """Of the method that our runner takes: that of the shortest context with room, and of those the narrowest."""
    fitting = [shape for shape in costs if position <= shape.past and count <= shape.width]
    return costs[min(fitting, key=lambda shape: (shape.context, shape.width))]


def prompt_cost(costs, length):
    chunk = max(shape.width for shape in costs)
    return sum(call_cost(costs, start, min(chunk, length - start)) for start in range(0, length, chunk))


def peer_cycles(command):
    report = subprocess.run(shlex.split(command), check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
    estimates = sorted(events[ESTIMATE.decode()] for events in json.loads(report)["graphs"])
    return {DECODE: estimates[0], PREFILL: estimates[-1]}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("checkpoint", nargs="?")
    source.add_argument("--shape", choices=shapes.SHAPES, help="random weights of this shape instead")
    parser.add_argument("--layers", type=int, default=2, help="of --shape")
    parser.add_argument("--vocabulary", type=int, help="of --shape")
    parser.add_argument("--scheme", default="16a4w", help="of --shape")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--soc", default="SA8797")
    parser.add_argument("--peer", metavar="COMMAND")
    parser.add_argument("--prompt_tokens", type=int, default=384)
    parser.add_argument("--tokens_per_call", type=float, default=1.0, help="as benchmarks.drafts gives it")
    args = parser.parse_args()
    terminal.quiet()
    target = QnnTarget(find_soc(args.soc))
    if not target.soc.has_cycle_estimate:
        parser.error(f"The compiler estimates no cycles for {args.soc}.")

    with tempfile.TemporaryDirectory() as name, Compiler() as compiler:
        path = Path(name) / "model.pte"
        model = random_model(args, path.parent) if args.shape else load_model(args.checkpoint, args.context)
        program = target.build(model)
        compiled = compiler.compile(program, target.soc.model, path, shared_weights=True)
        print(f"model.pte is {path.stat().st_size / 1e6:.1f} MB")
        bare = Methods({DECODE: weights_alone(program.graphs[DECODE])}, {}, [range(1)])
        floors = [compiler.compile(bare, target.soc.model, path, shared).cycles[DECODE] for shared in (True, False)]
    peer = peer_cycles(args.peer) if args.peer else {}

    print(f"{'':<24}{'M cycles':>9}{'peer':>7}{'ratio':>7}{'MB read':>9}{'spilled':>9}")
    for method, cycles in compiled.cycles.items():
        beside = f"{peer[method] / 1e6:7.2f}{peer[method] / cycles:7.2f}" if method in peer else " " * 14
        read, spilled = (compiled.traffic[method][key] / 1e6 for key in ("read_total", "spill"))
        print(f"{method:<24}{cycles / 1e6:9.2f}{beside}{read:9.1f}{spilled:9.1f}")
    print(f"the weights alone take {floors[0] / 1e6:.2f} for a token, or {floors[1] / 1e6:.2f} if they are not shared")
    costs = {Shape(*program.graphs[method].inputs[1].shape[2:]): cycles for method, cycles in compiled.cycles.items()}
    print(f"a prompt of {args.prompt_tokens} tokens takes {prompt_cost(costs, args.prompt_tokens) / 1e6:.2f}")
    tree = call_cost(costs, args.prompt_tokens, TREE_WIDTH)
    print(f"a token after it takes {tree / args.tokens_per_call / 1e6:.2f}, at {args.tokens_per_call} tokens a call")


if __name__ == "__main__":
    main()
