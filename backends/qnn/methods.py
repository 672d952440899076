"""Everything that goes into a QNN `.pte`, as plain data. Both of a bundle's files come from one of these."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from backends.ir.graph import Graph, fingerprint
from backends.lookup import Table
from backends.qnn.contract import Shape
from backends.runners import Constant


@dataclass(frozen=True)
class Methods:
    graphs: dict[str, Graph]
    constants: dict[str, Constant]
    shards: list[range]  # the layers in each HTP context
    planned: bool = False  # the file provides the memory of inputs and outputs; if not, the runner binds its own
    further: tuple[Shape, ...] = ()  # those of the graphs that only our runner calls
    table: Table | None = None  # of per-layer embeddings, which no HTP context could hold

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.graphs)

    def renamed(self, names: Mapping[str, str]) -> Methods:
        return replace(self, graphs={names.get(name, name): graph for name, graph in self.graphs.items()})

    @property
    def stock(self) -> Methods:
        """Without the further graphs. Its constants still list them."""
        further = {shape.method for shape in self.further}
        return replace(self, graphs={name: x for name, x in self.graphs.items() if name not in further}, further=())
