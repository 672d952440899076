"""What Qualcomm's runner makes of its --decoder_model_version, as read in ExecuTorch 1.5.

It ignores the program's stop tokens. It stops at the tokenizer library's guess of EOS, and at the first id of one name
that the version fixes. The version also decides whether it passes a window mask.
"""

from dataclasses import dataclass

from runtime.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class RunnerVersion:
    name: str
    stop_name: str
    passes_window_mask: bool = False


LLAMA3 = RunnerVersion("llama3", "<|eot_id|>")  # Android's LlmModule is fixed to this one
GEMMA3 = RunnerVersion("gemma3", "<end_of_turn>", passes_window_mask=True)
VERSIONS = (
    LLAMA3,
    GEMMA3,
    RunnerVersion("smollm2_135m", "<|im_end|>"),
    RunnerVersion("phi_4_mini", "<|end|>"),
    RunnerVersion("gemma", "<end_of_turn>"),
)


def general_version(window_mask: bool) -> RunnerVersion:
    """The version that any model can take, once its tokenizer file reads that version's stop name as its own."""
    return GEMMA3 if window_mask else LLAMA3


def choose_version(tokenizer: Tokenizer, end_of_turn: int | None, window_mask: bool) -> RunnerVersion:
    """The version of the model's own family, whose built-in chat template is the nearest; else the general one."""
    for version in VERSIONS:
        stop = tokenizer.backend.backend_tokenizer.token_to_id(version.stop_name)
        if stop is not None and stop == end_of_turn and version.passes_window_mask == window_mask:
            return version
    return general_version(window_mask)
