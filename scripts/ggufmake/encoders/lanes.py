"""A small language for SIMD kernels. Running a kernel's Python once writes its LLVM code.

A `Value` holds one number in each lane. Every operation but `roughly` rounds as its scalar form does, and none is fused
or reordered. Python's own `for` and `if` act while the kernel is written; `loop`, `each` and `only_if` act as it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from llvmlite import ir

FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))


@dataclass(frozen=True)
class Kernel:
    builder: ir.IRBuilder
    lanes: int
    register: int  # float32 lanes in one of the CPU's registers


_kernel: ContextVar[Kernel] = ContextVar("kernel")
current = _kernel.get


@contextmanager
def kernel(module: ir.Module, arguments: int, lanes: int, register: int) -> Iterator[list[Value]]:
    """Write the function "run". Its arguments and its result are 64-bit integers, addresses included."""
    function = ir.Function(module, ir.FunctionType(LONG, [LONG] * arguments), "run")
    function.attributes.add("nounwind")
    token = _kernel.set(Kernel(ir.IRBuilder(function.append_basic_block()), lanes, register))
    try:
        yield [Value(argument) for argument in function.args]
    finally:
        _kernel.reset(token)


def finish(result: Value) -> None:
    current().builder.ret(result.to(LONG, signed=False).code)


def vector(kind: ir.Type, lanes: int | None = None) -> ir.VectorType:
    return ir.VectorType(kind, lanes or current().lanes)


def _operator(on_floats: str, on_ints: str, flipped: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        left, right = _alike(other, self) if flipped else _alike(self, other)
        return Value(getattr(current().builder, on_floats if self.is_float else on_ints)(left, right))

    return apply


def _comparison(sign: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        builder = current().builder
        on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        return Value((on_floats if self.is_float else builder.icmp_signed)(sign, *_alike(self, other)))

    return apply


class Value:
    """A number per lane, or one number for all lanes. `>>` fills with zeros."""

    def __init__(self, code: ir.Value) -> None:
        self._code = code

    @property
    def code(self) -> ir.Value:
        return self._code

    @property
    def type(self) -> ir.Type:
        return self._code.type

    @property
    def is_vector(self) -> bool:
        return isinstance(self.type, ir.VectorType)

    @property
    def kind(self) -> ir.Type:
        return self.type.element if self.is_vector else self.type

    @property
    def is_float(self) -> bool:
        return self.kind in (FLOAT, DOUBLE)

    __add__, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", flipped=True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", flipped=True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", flipped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", flipped=True)
    __floordiv__, __mod__ = _operator("", "udiv"), _operator("", "urem")
    __and__, __or__ = _operator("", "and_"), _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __le__, __gt__ = _comparison("<"), _comparison("<="), _comparison(">")
    equals, differs = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a kernel's values are unknown until it runs: use `where` or `only_if`")

    def __neg__(self) -> Value:
        return Value(current().builder.fneg(self.code))

    def __invert__(self) -> Value:
        return Value(current().builder.not_(self.code))

    def __abs__(self) -> Value:
        return self.math("fabs")

    def math(self, name: str) -> Value:
        return call(f"llvm.{name}.v{self.type.count}f32", self.type, self)

    def to(self, kind: ir.Type, signed: bool = True) -> Value:
        """Convert as a C cast does."""
        builder = current().builder
        if self.is_float:
            cast = builder.fpext if kind == DOUBLE else builder.fptosi
        elif kind == FLOAT:
            cast = builder.sitofp
        else:
            cast = builder.trunc if kind.width < self.kind.width else builder.sext if signed else builder.zext
        return Value(cast(self.code, vector(kind, self.type.count) if self.is_vector else kind))

    def view(self, kind: ir.Type) -> Value:
        """The same bits as another type of the same size."""
        return Value(current().builder.bitcast(self.code, vector(kind, self.type.count)))

    def bits(self) -> Value:
        """A condition's lanes as the bits of one integer."""
        return Value(current().builder.bitcast(self.code, ir.IntType(self.type.count))).to(LONG, signed=False)

    def any(self) -> Value:
        return self.bits().differs(0)


Operand = Value | float


def constant(number: float, kind: ir.Type | None = None) -> Value:
    return Value((kind or (INT if isinstance(number, int) else FLOAT))(number))


def constants(numbers: Sequence[int]) -> Value:
    return Value(vector(INT, len(numbers))(list(numbers)))


def splat(operand: Operand, lanes: int | None = None) -> Value:
    value = operand if isinstance(operand, Value) else constant(operand)
    if value.is_vector:
        return value
    builder, full = current().builder, vector(value.kind, lanes)
    first = builder.insert_element(full(ir.Undefined), value.code, INT(0))
    return Value(builder.shuffle_vector(first, first, vector(INT, lanes)(None)))


def _alike(*operands: Operand, lanes: int | None = None) -> list[ir.Value]:
    known = [operand for operand in operands if isinstance(operand, Value)]
    kind = known[0].kind if known else None
    lanes = next((value.type.count for value in known if value.is_vector), lanes)
    values = [operand if isinstance(operand, Value) else constant(operand, kind) for operand in operands]
    return [(splat(value, lanes) if lanes else value).code for value in values]


def call(name: str, result: ir.Type, *arguments: Value) -> Value:
    builder = current().builder
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(function, [argument.code for argument in arguments]))


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    lanes = condition.type.count if condition.is_vector else None
    return Value(current().builder.select(condition.code, *_alike(yes, no, lanes=lanes)))


def smaller(a: Value, b: Operand) -> Value:
    """`b` if either is NaN."""
    return where(a < b, a, b)


def larger(a: Value, b: Operand) -> Value:
    """`b` if either is NaN."""
    return where(a > b, a, b)


def clamp(value: Value, low: int, high: int) -> Value:
    return smaller(larger(value, low), high)


def roughly(a: Value, b: Value, c: Value) -> Value:
    """a * b + c, rounded once or twice as suits the CPU. It is only for where that cannot change a result."""
    return call(f"llvm.fmuladd.v{a.type.count}f32", a.type, *map(Value, _alike(a, b, c)))


def least_lane(value: Value) -> Value:
    while value.type.count > 1:
        value = smaller(*split(value, value.type.count // 2))
    return Value(current().builder.extract_element(value.code, INT(0)))


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    indices = list(picks)
    return Value(current().builder.shuffle_vector(a.code, b.code, vector(INT, len(indices))(indices)))


def split(value: Value, size: int) -> list[Value]:
    return [shuffle(value, value, range(start, start + size)) for start in range(0, value.type.count, size)]


def join(parts: Sequence[Value]) -> Value:
    """The inverse of `split`, for a power of two of parts."""
    if len(parts) == 1:
        return parts[0]
    front, back = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(front, back, range(2 * front.type.count))


def load(address: Value, kind: ir.Type) -> Value:
    builder = current().builder
    return Value(builder.load(builder.inttoptr(address.code, kind.as_pointer()), align=1))


def store(address: Value, value: Value) -> None:
    builder = current().builder
    builder.store(value.code, builder.inttoptr(address.code, value.type.as_pointer()), align=1)


def _reserve(kind: ir.Type, count: int | None = None) -> ir.Value:
    builder = current().builder
    here = builder.block
    builder.position_at_start(builder.function.entry_basic_block)
    slot = builder.alloca(kind, count)
    builder.position_at_end(here)
    return slot


def scratch(size: int) -> Value:
    """The address of `size` bytes on the stack, which start a cache line."""
    return Value(current().builder.ptrtoint(_reserve(vector(INT, 16), -(-size // 64)), LONG))


class Variable(Value):
    """A value that may change inside a loop or a branch. Each use reads its latest content."""

    def __init__(self, initial: Operand, per_lane: bool = True) -> None:
        initial = splat(initial) if per_lane or not isinstance(initial, Value) else initial
        super().__init__(initial.code)
        self._slot = _reserve(initial.type)
        self.set(initial)

    @property
    def code(self) -> ir.Value:
        return current().builder.load(self._slot)

    def set(self, value: Operand, when: Value | None = None) -> None:
        code = _alike(value, self)[0] if when is None else where(when, value, self).code
        current().builder.store(code, self._slot)

    def add(self, value: Value) -> None:
        self.set(self + value)


class Array:
    """Scratch space on the stack: `size` numbers in each lane."""

    def __init__(self, size: int, kind: ir.Type = FLOAT, start: ir.Value | None = None) -> None:
        self.size, self.kind = size, kind
        self._start = start or _reserve(vector(kind), size)

    def _address(self, index: Value | int) -> ir.Value:
        return current().builder.gep(self._start, [index.code if isinstance(index, Value) else LONG(index)])

    def __getitem__(self, index: Value | int) -> Value:
        return Value(current().builder.load(self._address(index)))

    def __setitem__(self, index: Value | int, value: Value) -> None:
        current().builder.store(value.code, self._address(index))

    def address(self, index: Value | int = 0) -> Value:
        return Value(current().builder.ptrtoint(self._address(index), LONG))

    def lane(self, index: Value | int, lane: Value) -> Value:
        """One lane's number, in an array of a 32-bit kind."""
        return load(self.address(index) + 4 * lane, self.kind)

    def group(self, index: Value | int, size: int) -> Array:
        return Array(size, self.kind, self._address(index * size))

    def indices(self) -> Iterator[Value]:
        return loop(self.size)

    def values(self) -> Iterator[Value]:
        return (self[i] for i in self.indices())

    def map(self, function: Callable[..., Value], *others: Array, out: Array | None = None) -> Array:
        out = out or Array(self.size)
        for i in self.indices():
            out[i] = function(self[i], *(other[i] for other in others))
        return out

    def sum(self, term: Callable[..., Value] = lambda value: value, *others: Array) -> Value:
        """Adds from first to last."""
        total = Variable(0.0)
        for i in self.indices():
            total.add(term(self[i], *(other[i] for other in others)))
        return total


def loop(count: Value | int, until: Callable[[], Value] | None = None) -> Iterator[Value]:
    """Repeat the body `count` times, at least once, or stop after a pass that makes `until()` true."""
    builder = current().builder
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(LONG)
    index.add_incoming(LONG(0), before)
    yield Value(index)
    following = Value(index) + 1
    again = following < count if until is None else (following < count) & ~until()
    index.add_incoming(following.code, builder.block)
    builder.cbranch(again.code, body, after)
    builder.position_at_end(after)


def each(numbers: Iterable[Any]) -> Iterator[Value]:
    """Repeat the body for each of some float32 constants."""
    builder, floats = current().builder, [float(number) for number in numbers]
    table = ir.GlobalVariable(builder.module, ir.ArrayType(FLOAT, len(floats)), builder.module.get_unique_name("table"))
    table.initializer, table.global_constant, table.linkage = table.value_type(floats), True, "private"
    for i in loop(len(floats)):
        yield splat(Value(builder.load(builder.gep(table, [LONG(0), i.code]))))


@contextmanager
def only_if(condition: Value) -> Iterator[None]:
    with current().builder.if_then(condition.code):
        yield


def set_bits(bits: Value) -> Iterator[Value]:
    """Repeat the body for the place of each bit that is set in one integer, from the lowest."""
    left = Variable(bits, per_lane=False)
    with only_if(bits.differs(0)):
        for _ in loop(bits.kind.width, until=lambda: left.equals(0)):
            yield Value(current().builder.cttz(left.code, ir.IntType(1)(1)))
            left.set(left & left - 1)


def either(condition: Value) -> Iterator[bool]:
    """Write the body twice, for True and for False; `condition` picks the one that runs."""
    with current().builder.if_else(condition.code) as branches:
        for outcome, branch in zip((True, False), branches, strict=True):
            with branch:
                yield outcome


def lookup(table: Sequence[float], index: Value) -> Value:
    """Each lane's entry in a table of 16 floats."""
    builder, register = current().builder, current().register
    entries = Value(vector(FLOAT, 16)([float(entry) for entry in table]))

    def part(picks: Value) -> Value:
        if register == 16:
            return call("llvm.x86.avx512.permvar.sf.512", entries.type, entries, picks)
        if register == 8:
            low, high = (call("llvm.x86.avx2.permps", half.type, half, picks) for half in split(entries, 8))
            return where(picks > 7, high, low)
        found = vector(FLOAT, register)(ir.Undefined)
        for lane in map(INT, range(register)):
            entry = builder.extract_element(entries.code, builder.extract_element(picks.code, lane))
            found = builder.insert_element(found, entry, lane)
        return Value(found)

    return join([part(picks) for picks in split(index, register)])
