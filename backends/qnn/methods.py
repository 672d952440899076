"""Everything that goes into a QNN `.pte`, as plain data. Both of a bundle's files come from one of these."""

from dataclasses import dataclass

from backends.ir.graph import Graph, fingerprint
from backends.runners import Constant


@dataclass(frozen=True)
class Methods:
    graphs: dict[str, Graph]
    constants: dict[str, Constant]
    shards: list[range]  # the layers in each HTP context
    planned: bool = False  # the file provides the memory of inputs and outputs; if not, the runner binds its own

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.graphs)
