"""What Qualcomm's runner makes of its --decoder_model_version, as read in ExecuTorch 1.5.

It ignores the program's stop tokens. It stops at the tokenizer library's guess of EOS, and at the first id of one name
that the version fixes. The version also decides whether it passes a window mask.
"""

from backends.runners import RunnerSettings, RunnerVersion

WITHOUT_WINDOW_MASK = RunnerSettings(
    general=RunnerVersion("llama3", "<|eot_id|>"),
    others=(
        RunnerVersion("smollm2_135m", "<|im_end|>"),
        RunnerVersion("phi_4_mini", "<|end|>"),
        RunnerVersion("gemma", "<end_of_turn>"),
    ),
    suits_android=True,
)
WITH_WINDOW_MASK = RunnerSettings(general=RunnerVersion("gemma3", "<end_of_turn>"), others=(), suits_android=False)
