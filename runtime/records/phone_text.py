"""How a phone reads and writes a bundle's text, as the manifest's `target` stores it."""

from dataclasses import dataclass

OWN_RUNNER_ONLY = "only libhalfbyte can drive this model. For TextLLMRunner, export with -qmode 8da4w"


@dataclass(frozen=True, kw_only=True)
class PhoneText:
    """A field that a bundle of format 1 lacks has a default, which stands for "unknown"."""

    tokenizer_file: str
    tokenizer_mismatch: str | None  # how ExecuTorch's C++ library differs from the checked tokenizer
    runner_version: str | None  # the --decoder_model_version that suits Qualcomm's runner
    tokenizer_texts: int | None = None  # how many texts the file was tried on, both ways
    runner_mismatch: str | None = None  # how a stock runner would stop where the model does not
    runner_stop_tokens: list[int] | None = None  # where the stock runner stops, with `runner_version` if it takes one
    runner_adds_bos: bool | None = None  # whether a runner that asks for BOS gets one; Qualcomm's always asks
    android_module: bool | None = None  # whether Android's LlmModule can run the program
    own_runner_only: bool = False
    chats_proved: int | None = None  # on how many the chat library's form of the template was compared with Jinja
    chat_limits: tuple[str, ...] = ()  # what that form cannot do, for which an app must render the template itself

    def gaps(self) -> list[str]:
        """What ships and was not shown to be right."""
        gaps = [f"{mismatch}." for mismatch in (self.tokenizer_mismatch, self.runner_mismatch) if mismatch]
        if self.tokenizer_texts is None:
            gaps.append(f"{self.tokenizer_file} was not tried on chats and other scripts, nor were the runners' stops.")
        return gaps

    def rows(self, text_runner: bool) -> list[tuple[str, str]]:
        """For the closing table. `text_runner` says that the program is for TextLLMRunner, not Qualcomm's runner."""
        tokenizer = self.tokenizer_file
        if self.tokenizer_texts and not self.tokenizer_mismatch:
            tokenizer += f", right both ways in ExecuTorch's C++ library on {self.tokenizer_texts} texts"
        rows = [("Tokenizer", tokenizer), ("Chat library", self.chat_library())]
        if self.own_runner_only:
            return [*rows, ("Stock runner", f"none: {OWN_RUNNER_ONLY}")]
        if text_runner:
            return [*rows, ("Stock runner", "TextLLMRunner (Android's LlmModule)")]
        return [*rows, ("Stock runner", self.qualcomm_runner()), ("Android", self.android())]

    def chat_library(self) -> str:
        if self.chats_proved is None:
            return "this bundle has no halfbyte.json; export its quantized/ folder again"
        if not self.chats_proved:
            return " ".join(["the app must pass rendered text.", *self.chat_limits])
        return " ".join([f"it writes what the chat template does, on {self.chats_proved} chats.", *self.chat_limits])

    def qualcomm_runner(self) -> str:
        if self.tokenizer_texts is None:  # the version stored then took no account of the window mask
            return "unknown; export again to learn which --decoder_model_version fits"
        if self.runner_version is None:
            return "no --decoder_model_version fits; use the manifest's stop_tokens"
        return f"qnn_llama_runner --decoder_model_version {self.runner_version} --tokenized_prompt FILE"

    def android(self) -> str:
        if self.android_module is None:
            return "unknown whether LlmModule stops where the model does"
        if not self.android_module:
            return "LlmModule cannot run this program rightly; for that, export with --kv-cache inplace"
        bos = "it adds BOS, so leave that out of the prompt" if self.runner_adds_bos else "it adds no BOS to the prompt"
        return f"LlmModule, model type 4; {bos}"
