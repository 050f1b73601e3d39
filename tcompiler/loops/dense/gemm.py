"""A contraction as calls of BLAS, one for each cell of its batch."""

from tcompiler.ir.expr import Access, type_of
from tcompiler.loops.builder import ZERO, Scope, fold, number, op, test
from tcompiler.loops.ir import INDEX, Call, Op, Role, Value
from tcompiler.loops.iteration import Iteration
from tcompiler.planner.dense.mapping import Blas, Contraction


def call_blas(loops: Iteration, product: Contraction, method: Blas) -> None:
    code, where = loops.code, loops.where
    looped, flat = product.depth[: method.looped], product.depth[method.looped :]
    (top, bottom), (low, high) = (loops.span(g) for g in (product.rows, product.columns))
    address = code.parameter("blas", INDEX, Role.GEMM, type_of(product.left).name)
    corner = code.scopes[0].indices
    for group, first in ((product.rows, top), (product.columns, low), (flat, ZERO)):
        # A flattened group moves as its last index does.
        corner |= dict.fromkeys(group, ZERO) | {group[-1]: first}

    def matrix(access: object, leading: tuple[str, ...]) -> tuple[Value, Value]:
        assert isinstance(access, Access)
        first = where.dense_element(access)
        return Op("shifted", (first.buffer, first.offset), first.type), where.step(
            access, leading[-1]
        )

    def call() -> None:
        flips_left, flips_right = method.transposed
        adds = fold("add", [ZERO, *map(code.index, looped)])
        arguments = (
            *map(number, map(int, method.transposed)),
            op("sub", bottom, top),
            op("sub", high, low),
            fold("mul", map(where.extent, flat)),
            *matrix(product.left, flat if flips_left else product.rows),
            *matrix(product.right, product.columns if flips_right else flat),
            test("ne", adds, ZERO),
            *matrix(where.nest.target, product.rows),
        )
        code.emit(Call("gemm", (address, *arguments)))

    batch = [loop for loop in where.nest.outer if loop.indices == product.batch]
    with code.inside(Scope()) as scope:
        loops.cells([loop.indices for loop in batch] + [looped] * bool(looped), call)
    code.scopes[-1].statements += scope.statements
