"""A subset of Python in which every value is a 64-bit word, translated to LLVM IR.

Drivers and their runtime are written in it. numba would take seconds over each, and has neither
records behind pointers nor addresses of functions.

    x.field, x[n]   the word at that place from the address x
    [a, b], "text"  the address of those words on the stack, or of a C string
    stack(n)        the address of so many words on the stack; n is a constant
    x.f(a)          f(x, a)
    a function      its address, unless it is called

A call whose first argument is `run` returns from the caller too, if it has set `run.status`.
"""

import ast
import types
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any

from tcompiler.records import record

_INSTRUCTIONS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.LShift: "shl",
    ast.RShift: "ashr",
}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}
_PREFIX = "tcompiler."


def symbol_of(name: str) -> str:
    return _PREFIX + name


@record(frozen=False)
class Module:
    """`calls` names the function for each operator that is not one instruction."""

    fields: Mapping[str, int]
    calls: Mapping[type[ast.operator], str]
    lines: list[str] = field(default_factory=list)
    arities: dict[str, int] = field(default_factory=dict)
    defined: set[str] = field(default_factory=set)

    def add(self, source: str, names: Mapping[str, Any]) -> None:
        """Translate the functions of `source`, whose global names are integers and functions."""
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef):
                assert node.name not in self.defined, node.name
                self.defined.add(node.name)
                self.lines += _Function(self, node, names).translated()

    def string(self, text: str) -> str:
        data, name = text.encode() + b"\0", f"@text.{len(self.lines)}"
        spelled = "".join(f"\\{byte:02X}" for byte in data)
        self.lines.append(f'{name} = private constant [{len(data)} x i8] c"{spelled}"')
        return f"ptrtoint (ptr {name} to i64)"

    def text(self) -> str:
        declared = (
            f"declare i64 @{symbol_of(name)}({', '.join(['i64'] * arity)})"
            for name, arity in self.arities.items()
            if name not in self.defined
        )
        return "\n".join([*self.lines, *declared])


class _Function:
    def __init__(self, module: Module, node: ast.FunctionDef, names: Mapping[str, Any]) -> None:
        self.module, self.node, self.names = module, node, names
        self.parameters = [argument.arg for argument in node.args.args]
        stored = (n for n in ast.walk(node) if isinstance(n, ast.Name))
        own = (n.id for n in stored if isinstance(n.ctx, ast.Store))
        self.locals = dict.fromkeys([*self.parameters, *own])
        self.entry = [f"%v.{name} = alloca i64" for name in self.locals]
        self.body = [f"store i64 %p.{name}, ptr %v.{name}" for name in self.parameters]
        self.count = 0
        # For each open loop, where `continue` and `break` go.
        self.loops: list[tuple[str, str]] = []

    def translated(self) -> list[str]:
        self.block(self.node.body)
        parameters = ", ".join(f"i64 %p.{name}" for name in self.parameters)
        head = f"define i64 @{symbol_of(self.node.name)}({parameters}) nounwind optsize {{"
        return [head, *self.entry, *self.body, "br label %leave", "leave:", "ret i64 0", "}"]

    def fresh(self) -> str:
        self.count += 1
        return f"t{self.count}"

    def emit(self, instruction: str) -> str:
        self.body.append(f"{(name := '%' + self.fresh())} = {instruction}")
        return name

    def stack(self, words: int) -> str:
        self.entry.append(f"{(name := '%' + self.fresh())} = alloca [{words} x i64], align 16")
        return name

    def go(self, target: str, then: str | None = None) -> None:
        """Jump to `target`, and go on writing at the label `then`."""
        self.body += [f"br label %{target}", f"{then or self.fresh()}:"]

    def unless(self, value: str, target: str) -> None:
        """Jump to `target` if `value` is zero."""
        flag, then = self.emit(f"icmp ne i64 {value}, 0"), self.fresh()
        self.body += [f"br i1 {flag}, label %{then}, label %{target}", f"{then}:"]

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr():
                self.value(node.value)
            case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
                for target, value in zip(targets, [*map(self.value, values)], strict=True):
                    self.store(self.place(target), value)
            case (
                ast.Assign(targets=[target], value=given)
                | ast.AnnAssign(target=target, value=ast.expr() as given)
            ):
                value = self.value(given)
                self.store(self.place(target), value)
            case ast.AugAssign():
                place = self.place(node.target)
                self.store(place, self.binary(node.op, self.load(place), self.value(node.value)))
            case ast.Return():
                returned = self.value(node.value) if node.value else 0
                self.body += [f"ret i64 {returned}", f"{self.fresh()}:"]
            case ast.If():
                self.either(
                    self.value(node.test),
                    lambda: self.block(node.body),
                    lambda: self.block(node.orelse),
                )
            case ast.While(orelse=[]):
                self.loop(lambda: self.value(node.test), node.body)
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=args), orelse=[]):
                self.counted(node, [*map(self.value, args)])
            case ast.Continue() | ast.Break():
                self.go(self.loops[-1][isinstance(node, ast.Break)])
            case _:
                raise NotImplementedError(ast.unparse(node))

    def either(self, value: str, then: Callable[[], None], otherwise: Callable[[], None]) -> None:
        other, end = self.fresh(), self.fresh()
        self.unless(value, other)
        then()
        self.go(end, other)
        otherwise()
        self.go(end, end)

    def loop(self, test: Callable[[], str], body: list[ast.stmt]) -> None:
        top, end = self.fresh(), self.fresh()
        self.go(top, top)
        self.unless(test(), end)
        self.loops.append((top, end))
        self.block(body)
        self.loops.pop()
        self.go(top, end)

    def counted(self, node: ast.For, bounds: list[str]) -> None:
        """A loop over a range whose step is positive."""
        start, stop, step = [*["0"] * (len(bounds) == 1), *bounds, "1"][:3]
        self.store(counter := self.stack(1), start)

        def advance() -> str:
            self.store(self.place(node.target), now := self.load(counter))
            self.store(counter, self.emit(f"add i64 {now}, {step}"))
            return self.compare("slt", now, stop)

        self.loop(advance, node.body)

    def load(self, place: str) -> str:
        return self.emit(f"load i64, ptr {place}")

    def store(self, place: str, value: str) -> None:
        self.body.append(f"store i64 {value}, ptr {place}")

    def word(self, address: str, index: str | int) -> str:
        pointer = self.emit(f"inttoptr i64 {address} to ptr")
        return self.emit(f"getelementptr i64, ptr {pointer}, i64 {index}")

    def place(self, node: ast.expr) -> str:
        match node:
            case ast.Name():
                return f"%v.{node.id}"
            case ast.Attribute():
                return self.word(self.value(node.value), self.module.fields[node.attr])
            case ast.Subscript():
                return self.word(self.value(node.value), self.value(node.slice))
        raise NotImplementedError(ast.unparse(node))

    def compare(self, how: str, a: str, b: str) -> str:
        return self.emit(f"zext i1 {self.emit(f'icmp {how} i64 {a}, {b}')} to i64")

    def binary(self, op: ast.operator, a: str, b: str) -> str:
        if name := self.module.calls.get(type(op)):
            return self.call(name, [a, b])
        return self.emit(f"{_INSTRUCTIONS[type(op)]} i64 {a}, {b}")

    def call(self, name: str, arguments: list[str]) -> str:
        assert self.module.arities.setdefault(name, len(arguments)) == len(arguments), name
        return self.emit(f"call i64 @{symbol_of(name)}({', '.join(f'i64 {a}' for a in arguments)})")

    def chosen(self, test: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        slot = self.stack(1)
        self.either(test, lambda: self.store(slot, then()), lambda: self.store(slot, otherwise()))
        return self.load(slot)

    def value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(value=str(text)):
                return self.module.string(text)
            case ast.Constant(value=int(number)):
                return str(int(number))
            case ast.Name() if node.id not in self.locals:
                return self.named(node.id)
            case ast.BinOp():
                return self.binary(node.op, self.value(node.left), self.value(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return self.compare("eq", self.value(node.operand), "0")
            case ast.UnaryOp(op=ast.USub()):
                return self.emit(f"sub i64 0, {self.value(node.operand)}")
            case ast.Compare():
                values, verdict = [*map(self.value, (node.left, *node.comparators))], "1"
                for op, a, b in zip(node.ops, values, values[1:], strict=False):
                    holds = self.compare(_COMPARISONS[type(op)], a, b)
                    verdict = self.emit(f"and i64 {verdict}, {holds}")
                return verdict
            case ast.BoolOp(values=[first, *others]):
                rest = ast.BoolOp(node.op, others) if others[1:] else others[0]
                known = self.value(first)
                branches = [lambda: known, lambda: self.value(rest)]
                return self.chosen(known, *branches[:: 1 if isinstance(node.op, ast.Or) else -1])
            case ast.IfExp():
                test = self.value(node.test)
                return self.chosen(
                    test, lambda: self.value(node.body), lambda: self.value(node.orelse)
                )
            case ast.List():
                address = self.emit(f"ptrtoint ptr {self.stack(len(node.elts))} to i64")
                for index, value in enumerate([*map(self.value, node.elts)]):
                    self.store(self.word(address, index), value)
                return address
            case ast.Call(func=ast.Name(id="stack"), args=[size]):
                words = eval(ast.unparse(size), dict(self.names))
                return self.emit(f"ptrtoint ptr {self.stack(words)} to i64")
            case ast.Call(func=ast.Attribute(value=owner, attr=name), keywords=[]):
                return self.call(name, [*map(self.value, (owner, *node.args))])
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                result = self.call(name, [*map(self.value, node.args)])
                if node.args and isinstance(first := node.args[0], ast.Name) and first.id == "run":
                    status = self.value(ast.Attribute(first, "status"))
                    self.unless(self.compare("eq", status, "0"), "leave")
                return result
        return self.load(self.place(node))

    def named(self, name: str) -> str:
        found = self.names[name]
        if isinstance(found, types.FunctionType):
            self.module.arities.setdefault(name, found.__code__.co_argcount)
            return f"ptrtoint (ptr @{symbol_of(name)} to i64)"
        return str(int(found))
