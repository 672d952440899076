"""A backend that the product has never seen, listed in the catalog and nowhere else, goes through every command.

Its program is no `.pte`: it is the quantized weights in one file, which its engine runs with float activations.
"""

import json
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch

from backends import catalog
from backends.script import Call, Run
from backends.target import LoweringCost, Target, Trial
from export import llama
from export.recipe import modes
from runtime import bundle, generate, inspect
from runtime.checkpoint.load import open_checkpoint
from runtime.engines.pytorch.eager import EagerEngine
from runtime.model.decoder import Decoder
from runtime.model.layers import densify
from runtime.model.model import fork
from runtime.quantized.weights import Grid
from runtime.records.program import Program

FILE = "model.toy"


@dataclass(frozen=True, kw_only=True)
class ToyProgram(Program):
    phone_file: ClassVar[str] = FILE
    host_file: ClassVar[str] = FILE

    def rows(self):
        yield "The app must ship", "the toy runtime"


@dataclass(frozen=True)
class ToyTarget(Target):
    name, longest_context, rounds_per_token = "Toy", 64, False

    def require(self, decoder, grids):
        pass

    def build(self, model):
        pass

    def cost(self, decoder, weight_bytes, verifies):
        return LoweringCost(0, 0, 0)

    def weight_grid(self, bits, group_size):
        return Grid(bits, group_size)

    def runs(self, grid, embedding=False):
        return True

    def lower(self, model, folder, for_host):
        densify(dense := fork(model.decoder))
        torch.save(dense.state_dict(), folder / FILE)
        digest = bundle.sha256(folder / FILE)
        return ToyProgram(backend="toy", longest_prompt=model.decoder.context, ops_sha256=digest, file_sha256=digest)

    @contextmanager
    def trial(self, model, folder, program):
        yield Trial([Run(lambda: Toy().engine(folder / FILE), [Call("all of it", 0, model.decoder.context)])])


class Toy(catalog.Backend):
    title, static_ranges, program = "Toy", False, ToyProgram
    schemes = (catalog.Scheme("toy8", 8, "toy"),)

    def check(self, options):
        pass

    def target(self, options):
        return ToyTarget()

    def engine(self, path):
        opened = open_checkpoint(str(path.parent / "quantized"))
        decoder = Decoder(opened.config, opened.context).requires_grad_(False)
        decoder.load_state_dict(torch.load(path))
        return EagerEngine(decoder)


@pytest.fixture
def export(checkpoint, tmp_path, command, monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_backend", sys.modules[__name__])
    monkeypatch.setitem(catalog.BACKENDS, "toy", "toy_backend:Toy")
    monkeypatch.setitem(modes.SCHEMES, "toy8", Toy.schemes[0])  # which is read from the catalog at import
    flags = "-qmode toy8 --effort none --max_seq_len 32 --limit 1 -n copy"
    return lambda: command(llama, "--model", checkpoint, "-o", tmp_path / "out", *flags.split())


def test_it_is_exported_verified_inspected_and_run(export, command, tmp_path):
    status, table, _ = export()
    out = tmp_path / "out"
    assert (
        status == 0 and "model.toy on this CPU" in table and "the toy runtime" in table and (out / "copy.toy").exists()
    )
    assert json.loads(command(inspect, out, "--json")[1])["verdict"] == {"status": "verified", "reasons": []}
    status, text, _ = command(generate, out, "--prompt", "Hi", "--max_new_tokens", 3)
    assert status == 0 and text.strip()


def test_its_wrong_program_fails_and_is_not_kept(export, tmp_path, monkeypatch):
    save = torch.save

    def spoiling(content, file):
        save(content | {"norm.weight": -content["norm.weight"]} if str(file).endswith(FILE) else content, file)

    monkeypatch.setattr(torch, "save", spoiling)
    status, _, errors = export()
    assert status == 1 and "does not match the eager model" in errors and not list(tmp_path.rglob("*.toy"))
