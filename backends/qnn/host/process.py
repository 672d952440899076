"""Runs QNN in a child process, since its libraries must be on the loader's path at start-up."""

from runtime.qnn.sdk import library_folder
from runtime.system.child import Child


class QnnProcess(Child):
    def __init__(self) -> None:
        super().__init__("QNN", library_folder())
        self.call("runtime.system.lazy_package:defer_init", "executorch.exir")
