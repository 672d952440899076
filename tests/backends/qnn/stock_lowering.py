"""Lowers a quantized checkpoint with ExecuTorch's quantizer and `QnnPartitioner`. Runs inside a `QnnProcess`."""

import torch
from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset
from executorch.backends.qualcomm.utils import utils as qnn
from executorch.runtime import Runtime
from torchao.quantization.pt2e import MinMaxObserver
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from runtime.checkpoint.load import load_model
from runtime.model import activations
from runtime.model.layers import densify


class Prefill(torch.nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens, mask, positions):
        x, view = self.decoder.embed(tokens), self.decoder.positions(positions, mask)
        for block in self.decoder.layers:
            x = block(x, view)
        return self.decoder.logits(x)


def lower_and_run(source, tokens):
    """The stock quantizer observes afresh, so it gets 8 bits with which to hold our 4-bit weights."""
    decoder, count = load_model(source, 32).decoder, len(tokens)
    activations.clear(decoder)
    densify(decoder)
    mask = torch.full((1, 1, count, count), -40.0).triu(1)
    inputs = torch.tensor([tokens], dtype=torch.int32), mask, torch.arange(count, dtype=torch.int32)[None]
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a8w, is_linear_per_channel=True, act_observer=MinMaxObserver)
    with torch.no_grad():
        torch.backends.mkldnn.is_available = lambda: False  # trace plain aten.linear
        observed = prepare_pt2e(torch.export.export(Prefill(decoder), inputs).module(), quantizer)
        observed(*inputs)
    options = qnn.generate_htp_compiler_spec(use_fp16=False)
    spec = qnn.generate_qnn_executorch_compiler_spec(QcomChipset.SM8650, options)
    pte = qnn.to_edge_transform_and_lower_to_qnn(convert_pt2e(observed), inputs, spec).to_executorch().buffer
    program = Runtime.get().load_program(pte)
    return pte, program.load_method("forward").execute(inputs)[0][0].numpy()
