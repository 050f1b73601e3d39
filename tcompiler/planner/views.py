"""Names for the views of tensors that a step hands to a plan of its own."""

from collections.abc import Mapping
from dataclasses import field

from tcompiler.ir.expr import Access, Expr, map_children
from tcompiler.ir.rewrites import fresh_name
from tcompiler.planner.plan import View
from tcompiler.planner.problem import Problem
from tcompiler.records import record, replace


@record(frozen=False)
class Viewing:
    """Accesses share a view if the same modes of one tensor have the indices of `widths`."""

    problem: Problem
    widths: Mapping[str, int]
    kind: str
    views: dict[str, View] = field(default_factory=dict)

    def view_of(self, access: Access) -> View:
        widths = (self.widths.get(s, 0) if isinstance(s, str) else 0 for s in access.subscripts)
        return View(access.name, tuple(widths))

    def name_of(self, access: Access) -> str:
        view, problem = self.view_of(access), self.problem
        name = next((name for name, other in self.views.items() if other == view), access.name)
        if name == access.name and any(view.widths):
            taken = [*self.views, *problem.setting.tensors, problem.destination.target.name]
            name = fresh_name(f"{access.name}*{self.kind}", taken)
        self.views[name] = view
        return name

    def renamed(self, expr: Expr) -> Expr:
        expr = map_children(expr, self.renamed)
        return replace(expr, name=self.name_of(expr)) if isinstance(expr, Access) else expr
