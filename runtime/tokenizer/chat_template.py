"""Renders a chat template, within limits of time, memory and size.

A template is a program that comes with the checkpoint. Jinja's sandbox keeps it from the system, but not from looping
or from building a huge string. So it runs in one small child process, which the kernel stops at the limits.
That process imports only Jinja, and gives templates the functions and the tag that Transformers gives them.
"""

import atexit
import json
import os
import resource
import signal
import threading
from collections.abc import Callable
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from runtime.system.child import Child
from runtime.system.errors import HalfbyteError, Refusal

CPU_SECONDS = 2  # for one chat; real templates take milliseconds
MEMORY_BYTES = 2**30
OWN_CHARACTERS = 250_000  # what a template may write beyond copies of its messages
COPIES = 4  # of the messages; escaping and indenting also make them longer
REMEDY = "Mend the model's chat_template.jinja."


class TemplateOverLimit(Refusal):
    """The template passed a limit, so other messages are not worth trying."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class PublicNamespace(Namespace):
    """Holds no name that starts with an underscore, since Python calls such attributes outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise TemplateError(f"a namespace may not hold {name}")
        super().__setitem__(name, value)


def raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def compiled(template: str) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    functions: dict[str, Callable[..., Any]] = {
        "raise_exception": raise_exception,
        "strftime_now": lambda form: datetime.now().strftime(form),
        "namespace": lambda *args, **kwargs: PublicNamespace(*args, **kwargs),
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
    }
    sandbox.filters["tojson"] = to_json
    return sandbox.from_string(template, globals=functions)


def render_in_child(template: str, variables: str) -> tuple[str, Refusal | None]:
    """The text, or why there is none. `variables` is JSON, so the template meets only plain data."""
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # the signal ends this process, even inside a C function
    try:
        text = compiled(template).render(json.loads(variables))
        text.encode()  # half of a surrogate pair is no text
    except MemoryError:
        return "", TemplateOverLimit(f"The chat template needs over {MEMORY_BYTES >> 30} GiB of memory. {REMEDY}")
    except Exception as error:  # a template can raise whatever Python can
        cause = "".join(filter(str.isprintable, " ".join(str(error).split())))[:300]
        return "", Refusal(f"The model's chat template rejects these messages: {cause or type(error).__name__}")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(text) > OWN_CHARACTERS + COPIES * len(variables):
        return "", TemplateOverLimit(f"The chat template adds over {OWN_CHARACTERS:,} characters to a chat. {REMEDY}")
    if not text.strip():
        return "", Refusal(f"The chat template renders nothing for these messages. {REMEDY}")
    return text, None


class Renderer:
    """Keeps the child between calls, so that a chat costs one exchange over a pipe."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.process: Child | None = None
        atexit.register(self.close)

    def close(self) -> None:
        if self.process:
            self.process.close()
        self.process = None

    def render(self, template: str, variables: str) -> str:
        with self.lock:
            if self.process is None or self.process.child.poll() is not None:
                self.close()
                self.process = Child("template")
            try:
                text, refusal = self.process.call(f"{__name__}:render_in_child", template, variables)
            except HalfbyteError as error:
                if self.process.child.poll() != -signal.SIGPROF:
                    raise
                raise TemplateOverLimit(f"The chat template runs for over {CPU_SECONDS} s. {REMEDY}") from error
            except BaseException:  # after an interrupt, the reply would be taken for the next call's
                self.close()
                raise
        if refusal:
            raise refusal
        return text


@cache
def renderer_of(process_id: int) -> Renderer:
    """A forked process must not share its parent's pipes."""
    return Renderer()


def render(template: str, variables: dict[str, Any]) -> str:
    return renderer_of(os.getpid()).render(template, json.dumps(variables, default=str))
