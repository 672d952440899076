"""How PyTorch is to run a checkpoint, and the flags that say so. This imports no torch, so that `--help` is quick."""

import argparse
from dataclasses import dataclass

KERNELS = ("auto", "float32", "bfloat16", "packed")


@dataclass(frozen=True)
class Execution:
    device: str | None = None  # None: a GPU where there is one
    kernels: str = "auto"
    compile: bool = False

    @property
    def approximates(self) -> bool:
        """Whether it insists on arithmetic other than that of the eager check."""
        return self.compile or self.kernels not in ("auto", "float32")


FAST, EXACT = Execution(), Execution(kernels="float32")


def add_flags(parser: argparse.ArgumentParser, default: Execution = FAST) -> None:
    add = parser.add_argument_group("running a checkpoint; under torchrun it is split over the ranks").add_argument
    add("--device", help="cpu, cuda or cuda:N (default: cuda where there is one)")
    add(
        "--kernels",
        choices=KERNELS,
        default=default.kernels,
        help="float32 is exact; packed takes the least memory; auto packs where that is faster (default: %(default)s)",
    )
    add("--compile", action="store_true", help="use torch.compile, and on a GPU replay each step as a CUDA graph")


def from_flags(args: argparse.Namespace) -> Execution:
    return Execution(args.device, args.kernels, args.compile)
