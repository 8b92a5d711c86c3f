"""The functions that are compiled and called: three for each type, and two for statistics."""

from collections.abc import Callable
from functools import partial

from llvmlite import ir

from . import codebook_quants, compensated, grid_quants, k_quants, simple_quants, ternary_quants
from .floats import from_brain, from_half
from .formats import ERROR_LANES, FORMATS, SOURCES
from .grid_search import GridSearch
from .lanes import (
    DOUBLE,
    FLOAT,
    INT,
    SHORT,
    Array,
    Value,
    Variable,
    constant,
    either,
    finish,
    join,
    kernel,
    larger,
    load,
    loop,
    split,
    store,
    vector,
)
from .packing import Fields
from .searches import square
from .tiles import Blocks, InputCheck, read, read_words, tiles, write

ENCODERS: dict[str, Callable[[Blocks], Fields]] = {
    "q2_K": k_quants.q2_k,
    "q3_K": k_quants.q3_k,
    "q4_K": k_quants.q4_k,
    "q5_K": k_quants.q5_k,
    "q6_K": k_quants.q6_k,
    "iq4_xs": codebook_quants.iq4_xs,
    "iq4_nl": codebook_quants.iq4_nl,
    "q4_0": partial(simple_quants.symmetric, bits=4),
    "q4_1": partial(simple_quants.affine, bits=4),
    "q5_0": partial(simple_quants.symmetric, bits=5),
    "q5_1": partial(simple_quants.affine, bits=5),
    "q8_0": simple_quants.q8_0,
}
GRID_ENCODERS: dict[str, Callable[[Blocks, GridSearch], Fields]] = {
    "iq1_s": ternary_quants.iq1_s,
    "iq1_m": ternary_quants.iq1_m,
    "iq2_xxs": grid_quants.iq2_xxs,
    "iq2_xs": grid_quants.iq2_xs,
    "iq2_s": grid_quants.iq2_s,
    "iq3_xxs": grid_quants.iq3_xxs,
    "iq3_s": grid_quants.iq3_s,
}


def _encoder(module: ir.Module, register: int, name: str, weighted: bool) -> None:
    size, block_bytes, grid = FORMATS[name].block_size, FORMATS[name].block_bytes, FORMATS[name].grid
    in_flight = 4 if size == 256 and not grid else 2  # registers per value, to hide the latency of the ordered sums
    with kernel(module, 8, in_flight * register, register) as arguments:
        start, source, count, per_row, importance, variances, table, out = arguments
        check = InputCheck()
        for numbers in tiles(count):
            x = read(start, source, [number * size for number in numbers], size)
            check.include(x)
            columns = None
            if weighted:
                columns = read_words([importance + number % per_row * (4 * size) for number in numbers], Array(size))

            def row_variance(numbers: list[Value] = numbers) -> Value:
                return join([load(variances + number // per_row * 4, vector(FLOAT, 1)) for number in numbers])

            blocks = Blocks(x, columns, row_variance, check.decline)
            fields = GRID_ENCODERS[name](blocks, GridSearch(grid, table)) if grid else ENCODERS[name](blocks)
            write([out + number * block_bytes for number in numbers], fields)
        finish(check.passed())


def _row_variances(module: ir.Module, register: int) -> None:
    with kernel(module, 5, register, register) as (start, source, count, width, out):
        for rows in tiles(count):
            total = Variable(0.0)
            for block in loop(width // 32):
                for value in read(start, source, [row * width + 32 * block for row in rows], 32).values():
                    total.add(square(value))
            for row, variance in zip(rows, split(total / width.to(FLOAT), 1), strict=True):
                store(out + 4 * row, variance)
        finish(count)


def _error_sums(module: ir.Module, register: int) -> None:
    with kernel(module, 5, ERROR_LANES, register) as (start, source, count, decoded, out):
        errors, worst, energy = Variable(constant(0, DOUBLE)), Variable(0.0), Variable(constant(0, DOUBLE))

        def include(read_at: Callable[[Value], Value]) -> None:
            for i in loop(count):
                x = read_at(i * ERROR_LANES)
                error = abs(load(decoded + i * (4 * ERROR_LANES), vector(FLOAT)) - x)
                errors.add(square(error.to(DOUBLE)))
                worst.set(larger(error, worst))
                energy.add(square(x.to(DOUBLE)))

        def halves(widen: Callable[[Value], Value], at: Value) -> Value:
            return widen(load(start + 2 * at, vector(SHORT)).to(INT, signed=False))

        for wide in either(source.equals(SOURCES.index("f32"))):
            if wide:
                include(lambda at: load(start + 4 * at, vector(FLOAT)))
                continue
            for brain in either(source.equals(SOURCES.index("bf16"))):
                include(partial(halves, from_brain if brain else from_half))
        for place, result in enumerate((errors, worst.to(DOUBLE), energy)):
            store(out + place * 8 * ERROR_LANES, result)
        finish(count)


def source_code(name: str, register: int) -> str:
    """LLVM code for "row_variances", "error_sums", or a type's name: alone, or with "-weighted" or "-panel"."""
    module = ir.Module(name)
    if name == "row_variances":
        _row_variances(module, register)
    elif name == "error_sums":
        _error_sums(module, register)
    elif name.endswith("-panel"):
        compensated.panel(module, register, name.removesuffix("-panel"))
    else:
        _encoder(module, register, name.removesuffix("-weighted"), name.endswith("-weighted"))
    return str(module)
