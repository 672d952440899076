"""The failures that a user is told about in a sentence, and their exit statuses."""


class HalfbyteError(Exception):
    """A failure whose message names the cause and the remedy."""

    status = 1


class Refusal(HalfbyteError):
    """The request or its input cannot work."""

    status = 2


class CheckFailed(HalfbyteError):
    """The work was done, and the result is not good enough to ship."""
