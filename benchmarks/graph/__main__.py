"""Compares forms of the HTP graph by the compiler's estimate of the bytes that one call moves.

    python -m benchmarks.graph OUT/quantized --contexts 512 4096

The checkpoint must be calibrated for the longest of them. Each graph is compiled alone, without shared weights.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from backends.ir.graph import Op, Tensor
from backends.qnn.build import concat_graph, inplace_graph
from backends.qnn.lower import compile_program
from backends.qnn.methods import Methods
from runtime.checkpoint.load import load_model
from runtime.cli import terminal


def as_linear(graph):
    """Each 1x1 convolution as FullyConnected."""
    ops = []
    for op in graph.ops:
        if op.kind != "Conv2d":
            ops.append(op)
            continue
        x, weight, *bias = op.inputs
        data = weight.data[0, 0].T
        matrix = Tensor(weight.name, data.shape, replace(weight.quantization, axis=0), data)
        flat = Tensor(f"{op.name}.flat", op.output.shape[2:], op.output.quantization)
        ops += [Op("FullyConnected", [x, matrix, *bias], flat, {}), Op("Reshape", [flat], op.output, {})]
    return replace(graph, ops=ops)


FORMS = {
    "decode": lambda decoder: concat_graph(decoder, 1, decoder.context, {}, False),
    "decode, split heads": lambda decoder: concat_graph(decoder, 1, decoder.context, {}, True),
    "decode, linear": lambda decoder: as_linear(concat_graph(decoder, 1, decoder.context, {}, False)),
    "decode, in place": lambda decoder: inplace_graph(decoder, decoder.context, {}),
    "prefill": lambda decoder: concat_graph(decoder, 128, decoder.context, {}, False),
    "prefill, split heads": lambda decoder: concat_graph(decoder, 128, decoder.context, {}, True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--contexts", type=int, nargs="+", default=[512])
    parser.add_argument("--soc", default="SM8650")
    args = parser.parse_args()
    terminal.quiet()
    print(f"{'context':<9}{'form':<22}{'floor':>9}{'read':>9}{'written':>9}{'spilled':>9}   (MB)")
    for context in args.contexts:
        decoder = load_model(args.checkpoint, context).decoder
        for name, build in FORMS.items():
            program, began = Methods({"graph": build(decoder)}, {}, [range(len(decoder.layers))]), time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                traffic = compile_program(program, args.soc, Path(folder) / "graph.pte").traffic["graph"]
            sizes = "".join(f"{traffic[key] / 1e6:9.1f}" for key in ("floor", "read_total", "write_total", "spill"))
            print(f"{context:<9}{name:<22}{sizes}   {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
