"""Hashes that say whether two models are the same. Checkpoints store them, so what they cover must never change.

They are XXH3, which runs at the speed of memory. They catch mistakes, not forgeries.
"""

import json
from dataclasses import astuple

import torch
import xxhash

from runtime.model.activations import floors_sums, has_float16_cache, key_offsets, sink_plans, spikes
from runtime.model.decoder import Decoder
from runtime.model.layers import quantized_weights
from runtime.model.model import Model
from runtime.model.rope import Rope
from runtime.quantized.taps import encodings


def digest(*items: object) -> str:
    total = xxhash.xxh3_128()
    for item in items:
        if isinstance(item, torch.Tensor):
            total.update(f"{item.dtype}{list(item.shape)}".encode())
            total.update(item.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            total.update(json.dumps(item, default=repr).encode())
    return total.hexdigest()


def weights_digest(decoder: Decoder) -> str:
    """Of every weight, in the type that it was stored in. It does not depend on the files' names or sharding."""
    tensors = dict(decoder.state_dict())
    for name, weight in quantized_weights(decoder).items():
        tensors |= {f"{name}.codes": weight.codes, f"{name}.scales": weight.scales}
        if weight.zeros is not None and weight.zeros.any():
            tensors[f"{name}.zeros"] = weight.zeros
        if weight.order is not None:
            tensors[f"{name}.order"] = weight.order
    return digest(*(part for name in sorted(tensors) for part in (name, tensors[name])))


def is_stretched(rope: Rope, context: int) -> bool:
    """Whether so long a context turns at other rates than a short one, as in LongRoPE."""
    return not torch.equal(rope.frequencies(context), rope.frequencies(1))


def model_digest(model: Model) -> str:
    """Of all that turns a chat into logits: the tokenizer, the weights, the settings and the activations' rounding."""
    decoder, config = model.decoder, model.decoder.config
    ropes = [
        [rope.dims, rope.theta, rope.kind, sorted(rope.scaling.items()), is_stretched(rope, decoder.context)]
        for rope in (config.rope, config.local_rope)
    ]
    scales = config.embedding_scale, config.attention_scale
    settings = [config.norm_eps, *scales, *(mixer.settings() for mixer in decoder.all_mixers)]
    if config.logit_cap or config.shares_caches:  # older digests must still hold
        settings += config.logit_cap, config.borrowing_layers
    ranges = sorted((name, *astuple(encoding)) for name, encoding in encodings(decoder).items())
    rounding: list[object] = [ranges, spikes(decoder), decoder.lm_head.dynamic]
    plans = {path: astuple(plan) for path, plan in sink_plans(decoder).items()}
    if any(since_format_3 := (plans, key_offsets(decoder), floors_sums(decoder))):  # older digests must still hold
        rounding += since_format_3
    if has_float16_cache(decoder):
        rounding.append("float16 cache")
    tokenizer = model.tokenizer
    template = tokenizer.template() if tokenizer.can_chat else None
    words = sorted(tokenizer.backend.get_vocab().items()), tokenizer.prefix, sorted(tokenizer.stop_ids), template
    return digest(words, weights_digest(decoder), settings, ropes, rounding)
