"""Fetches files of a model on the Hugging Face hub into its cache."""

from contextlib import suppress
from pathlib import Path

from runtime.system.errors import Refusal


def download(name: str, patterns: list[str]) -> Path:
    """The cache's folder for one commit of `ID` or `ID@REVISION`, with the files that match."""
    from huggingface_hub import errors, snapshot_download

    repository, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, ignore_patterns="*/*"
        )
    except errors.HFValidationError as error:
        raise Refusal(f"{name} is neither a folder nor a Hugging Face id.") from error
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise Refusal(
            f"{name} is not a folder, and Hugging Face did not serve it: {first_line(error)}\n"
            "Check the name, and run `hf auth login` if the model is gated."
        ) from error
    except Exception as error:  # the HTTP and Xet libraries each have their own types
        raise Refusal(
            f"{name} is not a folder, and its download from Hugging Face failed: {first_line(error)}\n"
            "Check the name, the connection and the disk, then run the command again. Finished files are kept."
        ) from error
    return Path(str(folder))


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def hub_files(repository: str, commit: str) -> set[str]:
    """The top-level files of a commit that `download` has seen, fetched or not. Makes no request."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):  # offline, with a cache that an older client filled
        return {file.path for file in get_cached_repo_tree(repository, revision=commit) if "/" not in file.path}
    return set()
