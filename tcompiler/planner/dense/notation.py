"""A mapping in words, and in the notation of Shi, Niranjan, Anandkumar and Cecka.

Indices in parentheses are flattened into one, and one in brackets is looped over, as a batch.
"""

from collections.abc import Mapping

from tcompiler.errors import counted
from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Expr, accesses, map_children
from tcompiler.ir.printing import show
from tcompiler.planner.dense import strides
from tcompiler.planner.dense.mapping import Blas, Contraction, Group, Tiles
from tcompiler.planner.nest import Draft
from tcompiler.planner.plan import Nest
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace

_TILES, _FLATTENED, _BATCHED = "register tiles", "flattened GEMM", "strided-batched GEMM"


def mapping_kind(product: Contraction) -> str:
    if not isinstance(product.method, Blas):
        return _TILES
    return _BATCHED if product.batch or product.method.looped else _FLATTENED


def _sides(nest: Nest) -> list[Group]:
    """The indices of the three sides of the innermost matrix product."""
    product = nest.contraction
    assert product is not None
    if isinstance(product.method, Blas):
        return [product.rows, product.columns, product.depth[product.method.looped :]]
    # Tiles flatten any indices, through tables.
    return [product.rows, product.columns, product.depth]


def mapping_lines(nest: Nest, tensors: Mapping[str, Tensor]) -> list[str]:
    product, sides = nest.contraction, _sides(nest)
    assert product is not None

    def marked(expr: Expr) -> Expr:
        if not isinstance(expr, Access):
            return map_children(expr, marked)
        parts: list[list[str]] = []
        previous = None
        for subscript in expr.subscripts:
            side = next((side for side in sides if subscript in side), None)
            text = (
                f"[{subscript}]" if side is None and isinstance(subscript, str) else str(subscript)
            )
            if side is None or side is not previous:
                parts.append([])
            parts[-1].append(text)
            previous = side
        texts = (part[0] if len(part) == 1 else f"({','.join(part)})" for part in parts)
        return replace(expr, subscripts=tuple(texts))

    # In the order that the user wrote them, as far as their positions tell.
    factors = sorted((product.left, product.right), key=lambda side: accesses(side)[0].at)
    texts = [show(marked(x)) if isinstance(x, Access) else f"({show(marked(x))})" for x in factors]
    if nest.body == product.total:
        return [f"{show(marked(nest.target))} = {' '.join(texts)}"]
    total = replace(nest.target, name="#")
    finish = rewrites.replace(nest.body, {product.total: total})
    return [f"{show(marked(total))} = {' '.join(texts)}", f"{show(nest.target)} = {show(finish)}"]


def for_mapping(draft: Draft) -> list[str]:
    product, extents = draft.nest.contraction, draft.nest.extents
    assert product is not None
    method, kind = product.method, mapping_kind(product)
    flat = product.depth[method.looped :] if isinstance(method, Blas) else product.depth
    m, n, k = (product.cells(g, extents) for g in (product.rows, product.columns, flat))
    count = strides.size(product.batch + product.depth, extents) // k
    products = f"{counted(count, 'product')} of {m:,} x {k:,} by {k:,} x {n:,}"
    if not isinstance(method, Tiles):
        return [f"{kind}: {products}, by BLAS on {'each thread' if count > 1 else 'its strides'}"]
    stairs = ", in a staircase of tiles" * product.has_stairs
    left = "packed too" if method.left else "read in place"
    return [
        f"{kind} of {method.rows.panel} x {method.columns.panel}: {products}, "
        f"with {','.join(product.columns)} in vector lanes",
        f"cache blocks of {counted(method.rows.block, 'row')}, "
        f"{counted(method.columns.block, 'column')} "
        f"and a depth of {method.depth.block:,}; {show(product.right)} is packed "
        f"block by block, and {show(product.left)} is {left}",
        *(
            f"{axis.group[-1]} is taken {axis.run} at a time, so that each line read is used whole"
            for axis in (method.columns, method.depth)
            if axis.run
        ),
        *(f"only {' <= '.join(chain)} is computed{stairs}" for chain in product.chains),
        *["the result is written past the caches"] * method.streams,
    ]
