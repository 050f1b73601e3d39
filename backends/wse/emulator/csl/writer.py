"""Collects the Python text of one function, and the cycles that it costs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

Block = list["str | Block"]


@dataclass(eq=False)
class Writer:
    name: str
    body: Block = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    is_generator: bool = False
    finished: bool = False
    # Its variables in memory, and the functions that it calls, give the depth of the stack.
    frame_bytes: int = 0
    callees: list["Writer"] = field(default_factory=list)
    depth: int = 0
    # Cycles that have passed but are not yet on the core's clock.
    pending: int = 0
    # Whether this statement has already let the machine catch up.
    met: bool = False
    _variables: int = 0

    def variable(self) -> str:
        self._variables += 1
        return f"v{self._variables}"

    def line(self, text: str) -> None:
        self.body.append(text)

    def assign(self, expression: str) -> str:
        name = self.variable()
        self.line(f"{name} = {expression}")
        return name

    def flush(self) -> None:
        if self.pending:
            self.line(f"core.now += {self.pending}")
            self.pending = 0

    def meet(self, site: str) -> None:
        if not self.met:
            self.flush()
            self.line(f"if core.now >= core.horizon: yield {site}")
            self.met = self.is_generator = True

    def open(self, header: str) -> Block:
        """Adds a compound statement, whose body is written `inside` the result."""
        self.flush()
        block: Block = []
        self.body += [header, block]
        return block

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.flush()
        outer, self.body, self.met = self.body, block, False
        self.depth += 1
        try:
            yield
        finally:
            self.flush()
            self.body, self.met = outer, False
            self.depth -= 1

    def definition(self) -> Block:
        return [f"def {self.name}({', '.join(self.parameters)}):", self.body]


def render(block: Block, indent: str = "") -> Iterator[str]:
    for item in block or ["pass"]:
        if isinstance(item, str):
            yield indent + item
        else:
            yield from render(item, indent + " ")
