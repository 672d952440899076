"""Lets a package's modules be imported without first running its slow `__init__`.

`executorch.exir` loads PyTorch's whole compiler, which takes seconds in each process. Writing, reading and running a
`.pte` needs only its schema and its serializer.
"""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any


def defer_init(name: str) -> None:
    """The package's `__init__` then runs only if something that it defines is asked for."""
    parent, _, last = name.rpartition(".")
    if name in sys.modules or (spec := find_spec(name)) is None:
        return
    package = module_from_spec(spec)

    def first_use(attribute: str) -> Any:
        if attribute.startswith("__") or find_spec(f"{name}.{attribute}"):  # a module, which `import` goes on to load
            raise AttributeError(attribute)
        del package.__getattr__
        assert spec.loader
        spec.loader.exec_module(package)
        return getattr(package, attribute)

    package.__getattr__ = first_use  # type: ignore[method-assign]
    sys.modules[name] = package
    setattr(import_module(parent), last, package)
