"""Quantizes with another package, 4-bit symmetric, and saves the result as a float checkpoint for scoring.

This runs in the peers' own environment, so it imports nothing of Halfbyte's.
"""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_MSE_TOKENS = 512


def auto_round(model, tokenizer, samples, group_size, iterations):
    from auto_round import AutoRound

    tuner = AutoRound(
        model,
        tokenizer=tokenizer,
        bits=4,
        group_size=group_size or -1,
        sym=True,
        dataset=list(samples.split(1)),
        nsamples=len(samples),
        seqlen=samples.shape[1],
        iters=iterations,
        batch_size=8,
        device_map=0 if torch.cuda.is_available() else "cpu",
        low_cpu_mem_usage=False,
    )
    return tuner.quantize()[0]


def llmcompressor(model, tokenizer, samples, group_size, rotate):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.transform import SpinQuantModifier

    shape = {"strategy": "group", "group_size": group_size} if group_size else {"strategy": "channel"}
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "observer": "mse", **shape}
    scheme = {"targets": ["Linear"], "weights": weights}
    recipe = [GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"], actorder="static")]
    if rotate:
        recipe.insert(
            0, SpinQuantModifier(rotations=["R1", "R2"], transform_type="random-hadamard", transform_block_size=64)
        )
    data = Dataset.from_dict({"input_ids": samples.tolist(), "attention_mask": torch.ones_like(samples).tolist()})
    options = {"num_calibration_samples": len(samples), "layerwise_compression": False}
    oneshot(model=model, processor=tokenizer, dataset=data, recipe=recipe, **options)
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            zeros, arguments = getattr(layer, "weight_zero_point", None), layer.quantization_scheme.weights
            layer.weight.copy_(fake_quantize(layer.weight, layer.weight_scale, zeros, arguments))
    return model


def torchao_hqq(model, group_size):
    """Its scale-only HQQ, which takes no data."""
    from torchao.quantization.quant_primitives import _choose_qparams_and_quantize_scale_only_hqq

    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            size = group_size or layer.in_features
            codes, scales = _choose_qparams_and_quantize_scale_only_hqq(layer.weight, [1, size], -8, 7)
            layer.weight.copy_(codes * scales.repeat_interleave(size, 1))
    return model


def seq_mse(model, samples):
    """Qualcomm's search for each layer's scale, from the ExecuTorch wheel, with the observer and the 50 candidates of
    its exporter. That exporter searches on one batch of the float model's inputs, and so does this."""
    from executorch.backends.qualcomm._passes.seq_mse import SeqMseModule
    from executorch.backends.qualcomm.quantizer.qconfig import get_ptq_per_channel_quant_config

    convolution = SimpleNamespace(target=torch.ops.aten.conv2d.default, args=())
    grid = get_ptq_per_channel_quant_config(torch.uint16, torch.int4).weight
    settings = {key: getattr(grid, key) for key in ("dtype", "quant_min", "quant_max", "qscheme", "ch_axis")}
    solved = {}

    def search(layer, inputs, outputs):
        observer, filters = grid.observer_or_fake_quant_ctr(**settings), layer.weight[..., None, None]
        observer(filters)
        module = SeqMseModule(filters, None, convolution, observer, num_candidates=50)
        module(*(x.flatten(0, 1).T[None, :, None] for x in (inputs[0], outputs)))
        scales, zeros = observer.calculate_qparams()
        solved[layer] = module._fake_quant(scales * module.best_candidate_step, zeros.int()).flatten(1)

    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(search)
    model.model(samples[: max(1, SEQ_MSE_TOKENS // samples.shape[1])])
    for layer, weight in solved.items():
        layer.weight.copy_(weight)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peer", choices=["auto-round", "llmcompressor", "llmcompressor-rotated", "torchao-hqq", "seq-mse"]
    )
    parser.add_argument("model")
    parser.add_argument("samples", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--group_size", type=int)
    parser.add_argument("--iterations", type=int, default=200)
    args = parser.parse_args()
    samples, tokenizer = torch.load(args.samples), AutoTokenizer.from_pretrained(args.model)
    began = time.perf_counter()
    if args.peer == "auto-round":
        model = AutoModelForCausalLM.from_pretrained(args.model)
        model = auto_round(model, tokenizer, samples, args.group_size, args.iterations)
    else:
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
        if args.peer == "torchao-hqq":
            model = torchao_hqq(model, args.group_size)
        elif args.peer == "seq-mse":
            model = seq_mse(model, samples)
        else:
            model = llmcompressor(model, tokenizer, samples, args.group_size, args.peer.endswith("rotated"))
    seconds = time.perf_counter() - began

    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, tie_word_embeddings=False)
    solved = model.state_dict()
    plain.load_state_dict({name: solved[name].cpu() for name in plain.state_dict()})
    plain.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)
    (args.out / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
