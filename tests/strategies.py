"""Random programs with operands to match."""

import math
import re
from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

import tcompiler as tc

FLOATS = ["float64", "float64", "float32"]
EVERY_TYPE = [
    *FLOATS,
    "int64",
    "int32",
    "int8",
    "uint8",
    "uint64",
    "bool",
    "complex128",
    "complex64",
]
LAYOUTS = ["C", "F", "reversed", "strided", "broadcast"]
EXTENTS = [2, 3, 4, 5, 3, 1, 7, 11, 19, 0]


# Hypothesis's own choices shrink well but favour small programs; true ones reach further.
randoms = st.booleans().flatmap(lambda true: st.randoms(use_true_random=true))


def formats(ndim):
    return randoms.map(lambda random: pick_format(random, ndim))


def pick_format(random, ndim):
    order = ",".join(map(str, random.sample(range(ndim), ndim)))
    kinds = ["compressed"]
    for _ in range(ndim - 1):
        options = ["compressed", "dense", "singleton"][: 2 + (kinds[-1] != "dense")]
        kinds.append(random.choice(options))
    if kinds[1:2] == ["compressed"] and random.randint(0, 1):
        kinds[0] = "dense"
    if ndim == 2 and random.randint(0, 3) == 3:
        return (
            f"{random.choice(['bsr', 'bsr', 'bsc'])}({random.randint(1, 4)},{random.randint(1, 4)})"
        )
    return random.choice(["coo", "csf", f"csf({order})", f"{','.join(kinds)}({order})"])


def laid_out(array, layout):
    """An array with the same shape, and the same values unless it is broadcast."""
    if layout == "F":
        return np.array(array, order="F")
    if layout == "reversed" and array.ndim:
        return np.flip(np.flip(array).copy())
    if layout == "strided" and array.ndim:
        return np.repeat(array, 2, axis=-1)[..., ::2]
    if layout == "broadcast" and array.ndim:
        return np.broadcast_to(array[:1], array.shape)
    return array


@dataclass
class Writer:
    """Writes a program, and makes an operand for each new name that it uses."""

    random: object
    dtypes: list
    sparse_left: int
    with_nan: bool = False
    extents: dict = field(default_factory=dict)
    operands: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.random.randint(0, 2**16))
        for index in "ijklm"[: self.random.randint(2, 5)]:
            extent = self.pick(EXTENTS + list(self.extents.values()))
            self.extents[index] = extent if math.prod(self.extents.values()) < 300 else extent % 3

    def pick(self, options):
        return self.random.choice(list(options))

    def some(self, indices, least=0, most=3):
        most = min(most, len(indices))
        return self.random.sample(indices, self.random.randint(min(least, most), most))

    def values(self, shape):
        """Small whole numbers, on which sums and products are exact in any order."""
        dtype = np.dtype(self.pick(self.dtypes))
        array = np.array(self.rng.integers(-2 * (dtype.kind not in "ub"), 4, shape)).astype(dtype)
        if dtype.kind == "c":
            array += 1j * self.rng.integers(-1, 2, shape).astype(dtype)
        if self.with_nan and dtype.kind == "f":
            array[self.rng.random(shape) < 0.1] = np.nan
        return array

    def operand(self, shape, sparse=None):
        name, array = f"A{len(self.operands)}", self.values(shape)
        if shape and (self.sparse_left and self.pick([True, False]) if sparse is None else sparse):
            self.sparse_left -= 1
            stored = np.nonzero(self.rng.random(shape) < self.pick([0.3, 0.7, 0.1, 1, 0]))
            array = tc.sparse(stored, array[stored], shape, pick_format(self.random, len(shape)))
        else:
            array = laid_out(array, self.pick(LAYOUTS))
        self.operands[name], self.shapes[name] = array, shape
        return name

    def subscript(self, indices, extent):
        """An index of that extent, or else a literal or a gather. None if nothing fits."""
        fitting = [index for index in indices if self.extents[index] == extent]
        if fitting and self.random.randint(0, 9) < 9:
            return self.pick(fitting)
        if not extent:
            return None
        if not indices or self.random.randint(0, 1):
            return str(self.random.randint(0, extent - 1))
        name, along = f"I{len(self.operands)}", self.some(indices, 1, 2)
        entries = self.rng.integers(extent, size=[self.extents[index] for index in along])
        self.operands[name] = entries.astype(self.pick(["int64", "int32", "uint8"]))
        return f"{name}[{','.join(along)}]"

    def access(self, indices, name=None):
        if name is None and self.shapes and self.random.randint(0, 4) == 4:
            name = self.pick(self.shapes)
        if name is not None:
            before = dict(self.operands)
            subscripts = [self.subscript(indices, extent) for extent in self.shapes[name]]
            if None not in subscripts:
                return f"{name}[{','.join(subscripts)}]"
            self.operands = before
        used = self.some(indices, 1, 4)
        return self.spelled(used)

    def spelled(self, indices, sparse=None):
        name = self.operand(tuple(self.extents[index] for index in indices), sparse)
        return f"{name}[{','.join(indices)}]"

    def expr(self, indices, depth):
        kind = self.pick(["access", "mul", "sum", "mul", "add", "other"]) if depth else "access"
        unbound = [index for index in self.extents if index not in indices]
        if kind == "sum" and unbound:
            bound = self.some(unbound, 1, 2)
            name = self.pick(["sum", "sum", "sum", "max", "min", "prod"])
            if (name != "sum" and not self.is_real) or 0 in map(self.extents.get, bound):
                name = "sum"
            inside = self.access([]) if name == "prod" else self.expr(indices + bound, depth - 1)
            anchor = self.spelled(bound + self.some(indices, 0, 2))
            if name == "prod":
                return f"prod[{','.join(bound)}](sign({anchor} * 1)) * {inside}"
            return f"{name}[{','.join(bound)}]({anchor} {self.pick('**+')} ({inside}))"
        if kind in ("access", "sum"):
            return self.access(indices)
        templates = {"mul": ["({}) * ({})"], "add": ["({}) + ({})", "({}) * 1 - ({})"]}.get(kind)
        if templates is None:
            templates = ["2 * ({})", "({}) + 1", "-(1 * ({}))", "({})^2", "({}) / 4", "conj({})"]
            templates += ["where({}, {}, {})", "where({}, {}, 0)", "({}) == ({})", "({}) != 0"]
            if self.is_real:
                templates += ["abs({})", "max({}, {})", "min({}, 1)", "({}) > 0", "({}) <= ({})"]
        template = self.pick(templates)
        return template.format(
            *(self.expr(indices, depth - 1) for _ in range(template.count("{}")))
        )

    @property
    def is_real(self):
        return not any("complex" in dtype for dtype in self.dtypes)

    def statement(self, name):
        indices = self.some(list(self.extents))
        body, style = self.expr(indices, self.random.randint(1, 3)), self.random.randint(0, 9)
        anchor = self.spelled(self.some(indices, len(indices)))
        body = f"{anchor} {self.pick('**+')} ({body})"
        if style >= 8:
            shape = tuple(self.extents[index] for index in self.some(list(self.extents), 1))
            subscripts = [self.subscript(indices, extent) for extent in shape]
            loose = [i for i in indices if not any(i in (s or "") for s in subscripts)]
            if None not in subscripts:
                name = self.operand(shape)
                body = f"sum[{','.join(loose)}]({body})" if loose else body
                return f"{name}[{','.join(subscripts)}] += {body}"
        indices = indices + indices[:1] * (style == 7)
        self.shapes[name] = tuple(self.extents[index] for index in indices)
        return f"{name}[{','.join(indices)}] = {body}"

    def finish(self, source):
        return source, {name: v for name, v in self.operands.items() if f"{name}[" in source}


def write_program(random):
    """Any mix of operators, reductions, subscripts, element types and formats."""
    dtypes = random.sample(EVERY_TYPE, random.randint(1, 3))
    writer = Writer(random, dtypes, random.choice([1, 3, 5, 0]), random.randint(0, 1))
    lines = [writer.statement(f"R{n}") for n in range(random.randint(1, 2))]
    if writer.shapes.get("R0") is not None and random.randint(0, 1):
        indices = writer.some(list(writer.extents), 1)
        product = f"{writer.access(indices, 'R0')} * {writer.spelled(indices)}"
        lines.append(f"last[{indices[0]}] = {product}")
    return writer.finish("\n".join(lines))


def write_shared_rows(random):
    """Dense statements along one long index, which read operands and one another in any way."""
    writer = Writer(random, [random.choice([*FLOATS, "int64", "complex128"])], 0)
    length = random.choice([5, 21, 150])
    writer.extents = {"s": length, "t": length, "r": random.choice([1, 3, 4])}
    lines, assigned = [], []

    def factor(indices):
        names = [name for name in writer.shapes if writer.shapes[name]]
        return writer.access(indices, writer.pick(names) if names else None)

    for number in range(random.randint(2, 4)):
        indices = random.choice([["s"], ["s", "r"], ["s", "r"], ["r", "s"]])
        if not number or random.randint(0, 2) == 0:
            name = writer.operand(tuple(map(writer.extents.get, indices)))
            writer.operands[name] = writer.operands[name].copy()
        anchor = writer.spelled(indices) if random.randint(0, 1) or not number else None
        forms = ["{} * {}", "{} + {}", "where({} != 0, {}, 1)"] + ["max({}, {})"] * writer.is_real
        body = writer.pick(forms).format(factor(indices), factor(indices))
        if anchor or not all(re.search(rf"\b{index}\b", body) for index in indices):
            body = f"{anchor or writer.spelled(indices)} + {body}"
        kept = random.choice([indices, indices, indices, indices[:1], indices[1:]])
        if summed := [index for index in indices if index not in kept]:
            body = f"sum[{','.join(summed)}]({body})"
        if kept[:1] == ["s"] and random.randint(0, 3) == 0:
            name = writer.operand((6, *map(writer.extents.get, kept[1:])))
            writer.operands[name] = writer.operands[name].copy()
            lines.append(f"{name}[{','.join([writer.subscript(['s'], 6), *kept[1:]])}] += {body}")
            if "s]" not in lines[-1].partition(" ")[0]:
                lines[-1] = lines[-1].replace("+= ", "+= sum[s](") + ")"
        else:
            writer.shapes[name := f"R{number}"] = tuple(map(writer.extents.get, kept))
            lines.append(f"{name}[{','.join(kept)}] = {body}")
        assigned.append(name)
    return *writer.finish("\n".join(lines)), [*writer.some(assigned[:-1], 0, 3), assigned[-1]]


def write_contraction(random):
    """One sparse tensor times dense ones, with implicit sums and perhaps a function inside."""
    writer = Writer(random, [random.choice(FLOATS)], 0)
    indices = list(writer.extents)
    spine = writer.some(indices, 1, 4)
    factors = [writer.spelled(spine, sparse=True)]
    used = list(spine)
    for _ in range(random.randint(0, 4)):
        used += (own := writer.some(indices, 1, 2))
        factors.append(writer.spelled(own, sparse=False))
    product = " * ".join(random.sample(factors, len(factors)))
    if random.randint(0, 3) == 3:
        writer.extents["s"] = writer.pick([3, 1, 8, 21])
        model = " * ".join(writer.spelled([index, "s"], sparse=False) for index in spine)
        inside = writer.pick(["/ (1 + abs({}))", "* tanh({})", "* log(1 + ({})^2)"])
        product += " " + inside.format(f"sum[s]({model})")
    return writer.finish(f"R[{','.join(writer.some(sorted(set(used)), 0, 4))}] = {product}")


def write_sparse_algebra(random):
    """Sums of products of sparse tensors, which share few indices in many ways."""
    writer = Writer(
        random, [random.choice([*FLOATS, "int32", "complex128"])], 99, random.randint(0, 1)
    )
    indices = list(writer.extents)
    kept, terms = writer.some(indices, 0, 3), []
    for _ in range(random.choice([1, 1, 2, 3])):
        own = kept + writer.some([index for index in indices if index not in kept], 0, 2) or indices
        factors = [
            writer.spelled(writer.some(own, 1, 3), sparse=random.randint(0, 4) > 0)
            for _ in range(random.randint(1, 3))
        ]
        if random.randint(0, 3) == 3:
            factors.append(f"({writer.access(own)} + {writer.access(own)})")
        if missing := [i for i in own if not any(i in factor[2:] for factor in factors[:3])]:
            factors.append(writer.spelled(missing, sparse=True))
        summed = ",".join(index for index in own if index not in kept)
        terms.append(f"sum[{summed}]({' * '.join(factors)})" if summed else " * ".join(factors))
    return writer.finish(f"R[{','.join(kept)}] = {' + '.join(terms)}")


def write_dense_contraction(random):
    """Two or three dense factors with any batch, free and summed indices, and work around them."""
    dtypes = [random.choice([*FLOATS, "complex128", "complex64", "int64", "int8"])]
    writer = Writer(
        random, dtypes + ["int32"] * (random.randint(0, 5) == 5), 0, random.randint(0, 1)
    )
    roles = "mnk" + "".join(random.choices("bmnk", k=random.randint(0, 3)))
    writer.extents, cells = {}, 1
    for index in random.sample(range(len(roles)), len(roles)):
        extent = random.choice([2, 3, 4, 5, 8, 13, 16, 24, 37, 1] if cells < 600 else [2, 3, 1])
        writer.extents[f"{roles[index]}{index}"], cells = extent, cells * extent

    def having(kinds):
        found = [index for index in writer.extents if index[0] in kinds]
        return random.sample(found, len(found))

    factors = [writer.spelled(having("bmk")), writer.spelled(having("bnk"))]
    if random.randint(0, 2) == 2:
        factors.append(writer.access(having(random.choice(["bmk", "bnk", "mn"]))))
    if random.randint(0, 4) == 4:
        factors[0] = f"({factors[0]} + 1)^2"
    total = f"sum[{','.join(having('k'))}]({' * '.join(factors)})"
    around = random.choice(
        ["{0}", "{0}", "{0}", "3 * {0}", "{0} - {1}", "{1} * abs({0})", "{0} != 0"]
    )
    kept = having("bmn")
    return writer.finish(f"R[{','.join(kept)}] = {around.format(total, writer.access(kept))}")


def write_symmetric_program(random):
    """Terms that permute into each other, over tensors under several names; some with a flaw."""
    dtypes = random.sample(EVERY_TYPE, random.randint(1, 2))
    writer = Writer(random, dtypes, random.choice([0, 0, 1, 3]), random.randint(0, 3) == 3)
    order = random.choice([2, 2, 3, 3, 4])
    extent = random.choice([3, 2, 4, 5, 1, 0] + [11, 19] * (order == 2) + [9] * (order == 3))
    writer.extents = dict.fromkeys("abcdpq", extent) | {"n": writer.pick(EXTENTS), "r": 3}
    kept = list("abcd"[:order])

    def named_again(name):
        if random.randint(0, 2) < 2:
            return name
        writer.operands[other := f"A{len(writer.operands)}"] = writer.operands[name]
        return other

    def packed(ndim):
        cells = np.sort(np.indices((extent,) * ndim), axis=0)
        array = writer.values((extent,) * ndim)[tuple(cells)]
        writer.operands[name := f"A{len(writer.operands)}"] = tc.asarray(array, "symmetric")
        return name

    def element(name, indices):
        return f"{named_again(name)}[{','.join(random.sample(indices, len(indices)))}]"

    def alike(indices, along):
        """A factor for each index, all of one form."""
        X = writer.operand(tuple(writer.extents[i] for i in (*along, "a")))
        m = writer.operand((extent,))
        form = writer.pick(["{X}", "(1 * {X} - {m})"] * 3 + ["conj({X})", "({X} + {m})^2"])
        reads = (f"{named_again(X)}[{','.join([*along, i])}]" for i in indices)
        return [form.format(X=x, m=f"{m}[{i}]") for x, i in zip(reads, indices, strict=True)]

    def moment(indices):
        cut = writer.pick([len(indices), len(indices), 2])
        factors = alike(indices[:cut], "n") + alike(indices[cut:], "n")
        factors += [writer.spelled(["n"])] * (random.randint(0, 3) == 3)
        product = " * ".join(random.sample(factors, len(factors)))
        return f"sum[n]({product})" + writer.pick(["", "", " / 4"])

    def contracted(indices):
        summed = list("pq"[: random.randint(1, 2)])[: 5 - len(indices)]
        K = packed(len(indices) + len(summed))
        others = writer.pick(
            [
                lambda: alike(summed, ""),
                lambda: [writer.spelled([i]) for i in summed],
                lambda: [element(packed(len(summed)), summed)],
            ]
        )
        return f"sum[{','.join(summed)}]({' * '.join([element(K, indices + summed), *others()])})"

    def shared_out(indices):
        """A sum over which index stands apart."""
        C, v = packed(len(indices) - 1), writer.operand((extent,))
        terms = (f"{element(C, [j for j in indices if j != i])} * {v}[{i}]" for i in indices)
        return " + ".join(terms)

    def gram(indices):
        summed = list("pq"[: random.randint(1, 2)]) + ["d"] * (order == 2 and extent < 6)
        K = packed(len(summed) + 1)
        return f"sum[{','.join(summed)}]({' * '.join(element(K, [i, *summed]) for i in indices)})"

    def transformed(indices):
        summed, U = ["p", "q"], writer.operand((extent, extent))
        factors = [f"{named_again(U)}[{i},{j}]" for i, j in zip(indices, summed, strict=False)]
        K = element(packed(len(indices)), summed + indices[2:])
        return f"sum[p,q]({K} * {' * '.join(factors)})"

    def whole(indices):
        return element(packed(len(indices)), indices)

    def flawed(indices):
        K = packed(len(indices))
        others = [writer.subscript(indices, extent) or i for i in indices]
        return writer.pick([f"{K}[{','.join(others)}]", writer.spelled(writer.some(indices, 1, 2))])

    kinds = [moment, moment, moment, whole, whole, contracted, shared_out, gram, transformed]
    body = writer.pick(kinds)(kept)
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        template = writer.pick(["({}) + ({})", "({}) * ({})", "({}) * 1 - ({})", "({}) != ({})"])
        body = template.format(body, writer.pick([*kinds, flawed, flawed])(kept))
    if random.randint(0, 4) == 4:
        body, kept = f"({body}) * {writer.spelled(['r', *kept[:1] * (order > 2)])}", [*kept, "r"]
    modes = random.sample(kept, len(kept))
    lines, style = [f"R[{','.join(modes)}] = {body}"], random.randint(0, 7)
    read = f"R[{','.join(modes)}]"
    if style == 7 and "r" not in kept:
        lines = [f"{packed(order)}[{','.join(modes)}] += {body}"]
    elif style == 6:
        lines.append(f"S[{','.join(kept)}] = {read} * ({read} + {whole(kept[:order])})")
    elif style >= 4:
        left = writer.some(kept, 0, order - 1)
        summed = [i for i in kept if i not in left]
        fold = writer.pick(["sum", "sum", "max"]) if writer.is_real and extent else "sum"
        other = writer.pick([read, whole(kept[:order]), " * ".join(alike(kept[:2], ""))])
        lines.append(f"S[{','.join(left)}] = {fold}[{','.join(summed)}]({read} * {other})")
    return writer.finish("\n".join(lines))


symmetric_programs = randoms.map(write_symmetric_program)
dense_contractions = randoms.map(write_dense_contraction)
shared_rows = randoms.map(write_shared_rows)
sparse_algebra = randoms.map(write_sparse_algebra)
programs, contractions = randoms.map(write_program), randoms.map(write_contraction)
