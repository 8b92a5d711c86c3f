"""Rounding and 16-bit floats, in plain arithmetic so that no CPU needs a runtime library."""

from .lanes import FLOAT, INT, Value, clamp, current, larger, smaller, splat, where

INFINITY_BITS = 0x7F800000
ROUNDER = 1.5 * 2**23  # adding it leaves no room for a fraction
WRAP_LIMIT = 2.0**22 - 1


def whole(value: Value) -> Value:
    """The nearest whole number, ties to even, for values up to WRAP_LIMIT."""
    return value.math("rint") if current().register > 4 else value + ROUNDER - ROUNDER


def nearest(value: Value) -> Value:
    """As `whole`, but an integer, and past WRAP_LIMIT it wraps around as ggml's rounding does."""
    return ((value + ROUNDER).view(INT) & (2**23 - 1)) - 2**22


def level(value: Value, low: int, high: int, wraps: bool = True) -> Value:
    """The nearest whole number in a range, as a float. Not wrapping is quicker."""
    if wraps:
        return clamp(nearest(value), low, high).to(FLOAT)
    # Against a positive limit, floats order as their bits do, and integer units are the less busy ones.
    # A quarter rounds to zero too, and LLVM would spend two instructions on a maximum with zero itself.
    return whole(smaller(larger(value, low or 0.25).view(INT), splat(float(high)).view(INT)).view(FLOAT))


def signed_byte(value: Value) -> Value:
    return ((value + 128) & 255) - 128


def inverse(value: Value) -> Value:
    return where(value.differs(0), 1 / value, 0)


def magnitude_bits(value: Value) -> Value:
    return value.view(INT) & 0x7FFFFFFF


def to_half(value: Value) -> Value:
    """The bits of the nearest float16."""
    bits = magnitude_bits(value)
    normal = smaller((bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13, 0x7C00)
    subnormal = (abs(value) + 0.5).view(INT) - (126 << 23)
    unsigned = where(bits > INFINITY_BITS, 0x7E00, where(bits < 113 << 23, subnormal, normal))
    return value.view(INT) >> 16 & 0x8000 | unsigned


def from_half(half: Value) -> Value:
    """The float16 in the low 16 bits."""
    bits = half & 0x7FFF
    normal = (bits << 13) + where(bits < 0x7C00, 112 << 23, 224 << 23)
    subnormal = (bits.to(FLOAT) * 2.0**-24).view(INT)
    return (where(bits < 0x400, subnormal, normal) | (half & 0x8000) << 16).view(FLOAT)


def from_brain(half: Value) -> Value:
    """The bfloat16 in the low 16 bits."""
    return (half << 16).view(FLOAT)
