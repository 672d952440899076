"""Checks the bundled tokenizer as a phone will load it, and says which stock runner suits it."""

from pathlib import Path

from eval.text import BUILT_IN
from runtime.child import Child
from runtime.errors import HalfbyteError
from runtime.files import read_text
from runtime.model import Model
from runtime.phone_text import PhoneText
from runtime.tokenizer import Tokenizer

# The stock runner stops at a token that it derives from --decoder_model_version, and wraps prompts to match.
RUNNER_VERSIONS = {"<|im_end|>": "smollm2_135m", "<|eot_id|>": "llama3", "<|end|>": "phi_4_mini", "</s>": "llama2"}


def native_ids(path: Path, passages: list[str]) -> list[list[int]]:
    from pytorch_tokenizers import CppHFTokenizer, CppSPTokenizer

    native = CppHFTokenizer() if path.suffix == ".json" else CppSPTokenizer()
    native.load(str(path))
    return [native.encode(passage, 0, 0) for passage in passages]


def native_file(tokenizer: Tokenizer) -> str:
    """The file for the app. The C++ library cannot read the JSON form of a SentencePiece tokenizer."""
    return "tokenizer.model" if tokenizer.sentencepiece else "tokenizer.json"


def native_mismatch(folder: Path, tokenizer: Tokenizer) -> str | None:
    """None if ExecuTorch's C++ tokenizer gives the same ids as the one that the model was checked with."""
    passages = read_text(BUILT_IN).split("\n\n")
    try:
        with Child("tokenizer") as process:
            found = process.call(f"{__name__}:native_ids", folder.resolve() / native_file(tokenizer), passages)
    except HalfbyteError:
        return f"ExecuTorch's C++ tokenizer cannot load {native_file(tokenizer)}"
    wrong = sum(ids != tokenizer.encode(passage) for ids, passage in zip(found, passages, strict=True))
    return f"ExecuTorch's C++ tokenizer gives other ids for {wrong} of {len(passages)} passages" if wrong else None


def ship_tokenizer(model: Model, folder: Path, text_runner: bool) -> PhoneText:
    """Write the bundle's tokenizer files into an existing folder, and try the phone's as the phone will load it."""
    tokenizer = model.tokenizer
    tokenizer.save(folder)
    return PhoneText(
        tokenizer_file=native_file(tokenizer),
        tokenizer_mismatch=native_mismatch(folder, tokenizer),
        runner_version=runner_version(tokenizer),
    )


def runner_version(tokenizer: Tokenizer) -> str | None:
    stops = tokenizer.backend.convert_ids_to_tokens(list(tokenizer.stop_ids))
    return next((version for token, version in RUNNER_VERSIONS.items() if token in stops), None)
