"""How a phone reads and writes a bundle's text, as the manifest's `target` stores it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PhoneText:
    """A field that a bundle of format 1 lacks has a default, which stands for "unknown"."""

    tokenizer_file: str
    tokenizer_mismatch: str | None
    runner_version: str | None  # the --decoder_model_version that suits Qualcomm's runner

    def gaps(self) -> list[str]:
        """What ships and was not shown to be right."""
        return [f"{self.tokenizer_mismatch}."] if self.tokenizer_mismatch else []

    def rows(self, text_runner: bool) -> list[tuple[str, str]]:
        """For the closing table. `text_runner` says that the program is for TextLLMRunner, not Qualcomm's runner."""
        if text_runner:
            runner = "TextLLMRunner (Android's LlmModule)"
        elif self.runner_version:
            runner = f"qnn_llama_runner --decoder_model_version {self.runner_version}"
        else:
            runner = "no --decoder_model_version fits; use the manifest's stop_tokens"
        return [("Tokenizer", self.tokenizer_file), ("Stock runner", runner)]
