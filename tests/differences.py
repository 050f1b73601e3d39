"""Random scalar programs, and their gradients checked against differences of the reference."""

import numpy as np
from strategies import Writer
from support import dense

import tcompiler as tc
from tcompiler.frontends.parser import parse
from tcompiler.ir.checks import results_of

SMOOTH = [
    "tanh(({}) / 4)",
    "exp(-abs(1.0 * ({})))",
    "log(1 + abs(1.0 * ({})))",
    "sqrt(1 + abs(1.0 * ({})))",
    "sigmoid(real(1.0 * ({})))",
    "softplus(real(1.0 * ({})))",
    "({}) / (1 + abs(1.0 * ({})))",
    "(1 + abs(1.0 * ({})))^tanh(real(1.0 * ({})))",
    "(({}) / 2)^3",
    "sign(1.0 * ({}))",
    "imag(1.0 * ({}))",
]


class SmoothWriter(Writer):
    """Floats are not whole numbers, so that few programs are at a kink."""

    def values(self, shape):
        array = super().values(shape)
        if array.dtype.kind in "fc":
            array = np.array(array / 2 + self.rng.uniform(-0.25, 0.25, shape))
        return array

    def expr(self, indices, depth):
        unbound = [index for index in self.extents if index not in indices]
        kind = self.random.randint(0, 9) if depth else 0
        if kind == 9 and unbound:
            index = self.pick(unbound)
            return f"prod[{index}](tanh({self.spelled([index, *self.some(indices, 0, 1)])} * 1.0))"
        if kind < 7:
            return super().expr(indices, depth)
        template = self.pick(SMOOTH)
        return template.format(
            *(self.expr(indices, depth - 1) for _ in range(template.count("{}")))
        )


def write_loss(random):
    """A program with a real scalar result, and its operands."""
    dtypes = ["float64"] * 3 + random.sample(["complex128", "int8", "uint8", "bool", "float64"], 2)
    writer = SmoothWriter(random, dtypes, random.choice([0, 0, 1, 3]))
    lines = [writer.statement(f"R{n}") for n in range(random.randint(1, 3))]
    terms = []
    for name in results_of(parse("\n".join(lines))):
        shape = writer.shapes[name]
        writer.operands[weights := f"W{name}"] = writer.rng.uniform(-1, 1, shape)
        modes = ",".join("ijklm"[: len(shape)])
        terms.append(f"{weights}[{modes}] * {name}[{modes}]")
    return writer.finish("\n".join([*lines, f"total = {' + '.join(terms)}", "loss = real(total)"]))


def moved(operand, change):
    if isinstance(operand, tc.SparseTensor):
        values = operand.values + change[operand.coords]
        return tc.sparse(operand.coords, values, operand.shape)
    return np.asarray(operand + change)


def assert_gradients(source, operands, wrt=None, at_a_kink=None, **options):
    """Along a random direction in each operand. Differences tell nothing where there is a kink."""
    wrt = wrt or [name for name, v in operands.items() if np.asarray(dense(v)).dtype.kind in "fc"]
    kernel, rng = tc.grad(source, wrt, **options), np.random.default_rng(0)
    results = kernel(operands)
    value, *gradients = results
    centre = tc.reference(source, operands)
    np.testing.assert_allclose(value, centre, rtol=1e-9, atol=1e-9)
    compared = 0
    for name, gradient in zip(wrt, gradients, strict=True):
        operand, full = operands[name], np.asarray(dense(operands[name]))
        assert (gradient.shape, gradient.dtype) == (full.shape, full.dtype)
        assert isinstance(gradient, tc.SparseTensor) == isinstance(operand, tc.SparseTensor)
        if isinstance(operand, tc.SparseTensor):
            np.testing.assert_array_equal(gradient.coords, operand.coords)
        direction, step = rng.normal(size=full.shape), 1e-6
        if full.dtype.kind == "c":
            direction = direction + 1j * rng.normal(size=full.shape)
        up, down = (
            (tc.reference(source, operands | {name: moved(operand, h * direction)}) - centre) / h
            for h in (step, -step)
        )
        scale = 1 + abs(up) + abs(centre) / 100
        if abs(up - down) < 1e-3 * scale:
            claimed = np.vdot(dense(gradient), direction).real
            assert abs(claimed - (up + down) / 2) < 1e-5 * scale, (name, claimed, up, down)
            compared += 1
    if at_a_kink and not compared:
        at_a_kink()
    assert at_a_kink or compared == len(wrt)
    return results
