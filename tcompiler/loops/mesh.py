"""A stage's work on one PE, as Loops."""

import numpy as np

from tcompiler.loops.ir import Function, Literal, Parameter, Role, Var
from tcompiler.loops.mesh_diagonals import Diagonals
from tcompiler.loops.mesh_nest import REAL, RESULT, SCRATCH, SHORT, Nest, index_name
from tcompiler.planner.mesh.layout import ENTRIES, Kind, Layout, Subject


def buffers_of(layout: Layout) -> list[Var]:
    """A neutral name for each of the layout's pieces."""
    stage = layout.grid.stage
    names: dict[Subject, str] = {ENTRIES: "entry", stage.target: "result"}
    names |= {access: f"a{n}" for n, access in enumerate(stage.reads)}
    names |= {index: index_name(stage, index) for index in stage.dense}
    names |= {presence: f"part{n}" for n, presence in enumerate(stage.flags)}
    return [
        Var(names[piece.of], REAL)
        if piece.kind is Kind.VALUES
        else Var(f"{names[piece.of]}_{piece.kind.name.lower()}", SHORT)
        for piece in layout.pieces
    ]


def lower_layout(layout: Layout) -> Function:
    buffers = buffers_of(layout)
    parameters = (
        *(Parameter(var, Role.VALUES if var.type == REAL else Role.COORDINATES) for var in buffers),
        Parameter(RESULT, Role.OUT),
        Parameter(SCRATCH, Role.SCRATCH),
    )
    pieces = {(p.kind, p.of): (p, var) for p, var in zip(layout.pieces, buffers, strict=True)}
    with np.errstate(all="ignore"):
        body = (Diagonals if layout.grid.in_diagonals else Nest)(layout, pieces).body()
    return Function(str(layout.grid.stage), parameters, body, Literal(0.0, REAL))
