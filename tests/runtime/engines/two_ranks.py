"""What each rank runs for test_packed.py."""

import json
import sys
from dataclasses import replace

import torch

from eval import llama
from eval.metrics import divergence
from export.solvers import rtn
from runtime import generate
from runtime.checkpoint.load import load_model
from runtime.engines.execution import Execution
from runtime.engines.pytorch.host import host_engine
from runtime.model.layers import weighted
from runtime.model.model import fork
from runtime.quantized.weights import Grid
from runtime.system import ranks

chat, scoring = ([str(word) for word in words] for words in json.loads(sys.argv[1]))
torch.manual_seed(0)
tokens = torch.randint(260, (20,))
with ranks.joined("cpu"), torch.no_grad():
    for grid, scattered in [(None, 0), (Grid(4), 0), (Grid(4, 32, symmetric=False), 0), (Grid(4, 32), 1)]:
        decoder = load_model(chat[0], 32).decoder
        for layer in weighted(decoder).values() if grid else ():
            order = torch.randperm(layer.shape[1]) if scattered else None
            layer.quantize(replace(rtn.solve(layer.matrix(), grid), order=order))
        expected, whole = decoder(tokens[None])[0], sum(p.matrix().numel() for p in weighted(decoder.layers).values())
        exact, packed = (host_engine(fork(decoder), Execution("cpu", kernels)) for kernels in ("float32", "packed"))
        torch.testing.assert_close(exact.feed(tokens.tolist()), expected, atol=1e-4, rtol=0)
        assert divergence(expected, packed.feed(tokens.tolist())).mean() < 0.002
        assert sum(layer.weight.numel() for layer in weighted(exact.decoder.layers).values()) < 0.7 * whole
    assert generate.main(chat) == llama.main(scoring) == 0
