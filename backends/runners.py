"""What ExecuTorch's stock runners need to be told: by the program's constant methods, or by a setting."""

from dataclasses import dataclass

import numpy as np

from runtime.model.model import Model

Constant = bool | int | float | list[int] | np.ndarray


@dataclass(frozen=True)
class RunnerVersion:
    """A value of a runner's model setting. The runner stops at the first id of the name that goes with it."""

    name: str
    stop_name: str


@dataclass(frozen=True)
class RunnerSettings:
    """For a runner that ignores the program's stop tokens. These are the versions that can drive the program."""

    general: RunnerVersion  # any model can take it, once its tokenizer file reads that stop name as its own
    others: tuple[RunnerVersion, ...]  # each has one family's chat template built in
    suits_android: bool  # Android's LlmModule is fixed to the general one


def text_runner_constants(model: Model, context: int, dynamic: bool) -> dict[str, Constant]:
    """What `TextLLMRunner` reads. It feeds a program that is not dynamic one token at a time."""
    bos = model.tokenizer.backend.bos_token_id
    return {
        "get_max_seq_len": context,  # with less, it takes the cache for a ring, and runs past its end
        "get_max_context_len": context,
        "enable_dynamic_shape": dynamic,
        "use_kv_cache": True,
        "use_sdpa_with_kv_cache": dynamic,
        **({"get_eos_ids": list(model.tokenizer.stop_ids)} if model.tokenizer.stop_ids else {}),
        **({} if bos is None else {"get_bos_id": bos}),
    }
