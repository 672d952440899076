"""Checks the bundled tokenizer as a phone will load it, and says which stock runner suits it."""

from pathlib import Path

from runtime.files import read_text
from eval.text import BUILT_IN
from runtime.tokenizer import Tokenizer

# The stock runner stops at a token that it derives from --decoder_model_version, and wraps prompts to match.
RUNNER_VERSIONS = {"<|im_end|>": "smollm2_135m", "<|eot_id|>": "llama3", "<|end|>": "phi_4_mini", "</s>": "llama2"}


def native_mismatch(folder: Path, tokenizer: Tokenizer) -> str | None:
    """None if ExecuTorch's C++ tokenizer gives the same ids as the one that the model was checked with."""
    from pytorch_tokenizers import CppHFTokenizer

    native = CppHFTokenizer()
    try:
        native.load(str(folder / "tokenizer.json"))
        lines = read_text(BUILT_IN).split("\n\n")
        differing = sum(native.encode(line, 0, 0) != tokenizer.encode(line) for line in lines)
    except RuntimeError as error:
        return f"ExecuTorch's C++ tokenizer cannot use tokenizer.json ({error})"
    return f"ExecuTorch's C++ tokenizer gives other ids for {differing} of {len(lines)} test passages" if differing else None


def runner_version(tokenizer: Tokenizer) -> str | None:
    stops = tokenizer.backend.convert_ids_to_tokens(list(tokenizer.stop_ids))
    return next((version for token, version in RUNNER_VERSIONS.items() if token in stops), None)
