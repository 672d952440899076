"""Finds the folder that a user's SOURCE names, downloading it if it is a hub id."""

from pathlib import Path

from runtime.errors import Refusal

SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]


def locate(source: str, weights: bool = True) -> Path:
    """With `weights` off, only the config and tokenizer are fetched, so that a bad request fails early."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise Refusal(f"{source} is a file. Give the folder that holds it, or a Hugging Face id.")

    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import HFValidationError

    patterns = SMALL_FILES + (["model*.safetensors"] if weights else [])
    try:
        return Path(snapshot_download(source, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except HFValidationError as error:
        raise Refusal(f"{source} is neither a folder nor a Hugging Face id.") from error
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise Refusal(
            f"{source} is not a folder, and Hugging Face did not serve it: {cause}\n"
            "Check the name, and run `hf auth login` if the model is gated."
        ) from error


def canonical(source: str) -> str:
    """A name for the source that still finds it from another working directory."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source
