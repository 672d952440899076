"""Tensor parallelism: each rank keeps some of the attention heads, MLP channels and vocabulary rows.

A packed layout cannot be cut, so weights are cut before they are packed, and DTensor joins the ranks' results.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from runtime.engines.pytorch.packed import TILE
from runtime.model.decoder import Decoder
from runtime.model.layers import Linear, frozen
from runtime.system.marks import collective


class Summed(nn.Module):
    """Adds up the ranks' results. With `padding`, each has its own stretch of the channels, so they join end to end."""

    def __init__(self, part: nn.Module, mesh: DeviceMesh, padding: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.part, self.mesh, self.padding = part, mesh, padding

    @collective
    def forward(self, x: Tensor) -> Tensor:
        y = self.part(x)
        y = F.pad(y, self.padding) if self.padding else y
        return DTensor.from_local(y, self.mesh, [Partial()], run_check=False).full_tensor()


def share(size: int, unit: int, mesh: DeviceMesh) -> slice:
    """This rank's stretch of `size` channels, in whole units. Ranks may differ by one unit."""
    units, rank = -(-size // unit), mesh.get_local_rank()
    return slice(*(min(size, units * edge // mesh.size() * unit) for edge in (rank, rank + 1)))


def keep(layer: Linear, rows: slice = slice(None), columns: slice = slice(None)) -> None:
    """Cut a layer down to these outputs and inputs. The inputs must be whole groups."""
    if weight := layer.quantized:
        size = weight.grid.group_size
        groups = slice(columns.start // size, columns.stop // size) if size and columns.stop else slice(None)
        zeros = None if weight.zeros is None else weight.zeros[rows, groups].clone()
        codes, scales = weight.codes[rows, columns].clone(), weight.scales[rows, groups].clone()
        layer.quantize(replace(weight, codes=codes, scales=scales, zeros=zeros))
    else:
        layer.weight = frozen(layer.weight[rows, columns])
    layer.shape = len(range(layer.shape[0])[rows]), len(range(layer.shape[1])[columns])
    if layer.bias is not None:  # partial sums must hold it once between them
        layer.bias = None if columns.start else frozen(layer.bias[rows])


def by_outputs(layer: Linear, mesh: DeviceMesh) -> nn.Module:
    total = layer.shape[0]
    keep(layer, rows := share(total, TILE if total >= TILE * mesh.size() else 1, mesh))
    return Summed(layer, mesh, (rows.start, total - rows.stop))


def by_inputs(layer: Linear, unit: int, mesh: DeviceMesh) -> nn.Module:
    """For a layer whose inputs are spread over the ranks, in units of this many."""
    total, weight = layer.shape[1], layer.quantized
    columns = share(total, unit, mesh)
    if weight and (weight.order is not None or unit % (weight.grid.group_size or 1)):
        # Its groups straddle the ranks, as desc_act's do, so each needs the whole input.
        return nn.Sequential(
            Summed(nn.Identity(), mesh, (columns.start, total - columns.stop)), by_outputs(layer, mesh)
        )
    keep(layer, columns=columns)
    return Summed(layer, mesh)


def split(decoder: Decoder, mesh: DeviceMesh) -> None:
    """Keep only this rank's part. The decoder must have float activations."""
    for mixer in decoder.all_mixers:
        units = mixer.parallel_units(mesh.size())
        for name, reader in zip(mixer.reader_names, mixer.readers, strict=True):
            keep(reader, share(reader.shape[0], units[name], mesh))
        mixer.add_module(mixer.writer_name, by_inputs(mixer.writer, units[mixer.writer_name], mesh))
    decoder.add_module("lm_head", by_outputs(decoder.lm_head, mesh))
