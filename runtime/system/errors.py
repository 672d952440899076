"""The failures that a user is told about in a sentence, and their exit statuses."""

from pathlib import Path


class HalfbyteError(Exception):
    """A failure whose message names the cause and the remedy."""

    status = 1
    kept: Path | None = None  # where the export that failed has left its bundle


class Refusal(HalfbyteError):
    """The request or its input cannot work."""

    status = 2


class CheckFailed(HalfbyteError):
    """The work was done, and the result is not good enough to ship."""
