"""Elementwise primitives on vectors, to within a few units in the last place.

NaN stays NaN, and functions that vanish at zero keep their relative accuracy there.
Multiplications and additions are fused only where it is written out, so a node that is
computed twice has the same bits both times.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_bptt.engine.kernel.builder import BIT, FLOAT, INT, Value, suffix, vector_of
from jax_bptt.engine.kernel.nodes import Node

ELEMENTS = {"float32": FLOAT, "int32": INT, "bool": BIT}
_LN2 = math.log(2)
_LN2_HIGH = float(np.float32(_LN2))
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves a whole number, plus the bias, in the low bits.


def apply(node: Node, operands: list[Value]) -> Value:
    """The value of an elementwise node."""
    if node.op == "convert_element_type":
        return _convert(operands[0], ELEMENTS[node.dtype])
    if node.op == "integer_pow":
        return _integer_power(operands[0], node.detail)
    return RULES[node.op](*operands)


def identity_of(op: str, dtype: str) -> float:
    """What a reduction starts from."""
    largest, least = (math.inf, -math.inf) if dtype == "float32" else (2**31 - 1, -(2**31))
    return {"add": 0, "or": 0, "and": -1, "max": least, "min": largest}[op]


@functools.cache
def _fit(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of the polynomial through the function at Chebyshev's points."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.times_plus(x, coefficient)
    return result


def _limited(x: Value, low: float, high: float) -> Value:
    """In this form each side is one instruction, and NaN passes through."""
    x = (x.like(low) > x).where(low, x)
    return (x.like(high) < x).where(high, x)


def _exp_remainder(r: float) -> float:
    return (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5


def _expm1_near_zero(r: Value) -> Value:
    return (r * r).times_plus(_polynomial(r, _fit(_exp_remainder, -0.347, 0.347, 4)), r)


def _power_and_rest(x: Value) -> tuple[Value, Value]:
    """2^n and expm1(r), where x = n ln 2 + r. From n = 128 on, 2^n is infinite."""
    shifted = x.times_plus(1 / _LN2, _ROUNDER)
    r = (shifted - _ROUNDER).times_plus(-_LN2, x)
    return (shifted.cast("bitcast", INT) << 23).cast("bitcast", FLOAT), _expm1_near_zero(r)


def _exp(x: Value) -> Value:
    x = _limited(x, -104, 89)
    n = x.times_plus(1 / _LN2, _ROUNDER) - _ROUNDER
    r = n.times_plus(_LN2_HIGH - _LN2, n.times_plus(-_LN2_HIGH, x))
    return _scaled(_expm1_near_zero(r) + 1, n)


def _exp2(x: Value) -> Value:
    x = _limited(x, -150, 129)
    n = (x + _ROUNDER) - _ROUNDER
    return _scaled(_expm1_near_zero((x - n) * _LN2) + 1, n)


def _scaled(x: Value, n: Value) -> Value:
    """x 2^n, in two factors so that neither overflows before the result does."""
    whole = (n + _ROUNDER).cast("bitcast", INT) - n.like(_ROUNDER).cast("bitcast", INT)
    half = whole >> 1
    first, second = (((k + 127) << 23).cast("bitcast", FLOAT) for k in (half, whole - half))
    return x * first * second


def _small_expm1(x: Value) -> Value:
    power, rest = _power_and_rest(_limited(x, -20, 20))
    return power.times_plus(rest, power - 1)


def _tanh(x: Value) -> Value:
    e = _small_expm1(x + x)
    return e / (e + 2)


def _logistic(x: Value) -> Value:
    power, rest = _power_and_rest(_limited(-x, -87, 89))
    return 1 / power.times_plus(rest + 1, 1)


def _log_series(square: float) -> float:
    s = math.sqrt(square)
    return 2 * (math.atanh(s) / s - 1) / square


def _log(x: Value) -> Value:
    """x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1))."""
    bits = x.cast("bitcast", INT)
    n = (bits - x.like(math.sqrt(0.5)).cast("bitcast", INT)) >> 23
    m = (bits - (n << 23)).cast("bitcast", FLOAT)
    s = (m - 1) / (m + 1)
    square = s * s
    near_one = (s * square).times_plus(_polynomial(square, _fit(_log_series, 0, 0.03, 2)), s + s)
    result = n.cast("sitofp", FLOAT).times_plus(_LN2, near_one)
    special = x.equals(0).where(x.like(-math.inf), (x > 0).where(x, math.nan))
    return ((x > 0) & (x < math.inf)).where(result, special)


def _log1p(x: Value) -> Value:
    u = x + 1
    lost = (x - (u - 1)) / u
    return _log(u) + _is_finite(lost).where(lost, 0)


def _erfc_exponent(t: float) -> float:
    z = 2 / (t + 0.5) - 2
    return math.log(math.erfc(z) / (t + 0.5)) + z * z


def _erfc(x: Value) -> Value:
    """erfc z = t exp(P(t) - z^2), where t = 1 / (1 + z / 2) and P is smooth."""
    z = x.intrinsic("fabs")
    t = 2 / (z + 2)
    tail = t * _exp((-z).times_plus(z, _polynomial(t - 0.5, _fit(_erfc_exponent, -0.34, 0.5, 9))))
    return (x < 0).where(2 - tail, tail)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erf(x: Value) -> Value:
    near_zero = x * _polynomial(x * x, _fit(_erf_ratio, 0, 1, 6))
    return (x.intrinsic("fabs") < 1).where(near_zero, 1 - _erfc(x))


def _is_finite(x: Value) -> Value:
    return x.intrinsic("fabs") < math.inf


def _integer_power(x: Value, power: int) -> Value:
    if power < 0:
        return 1 / _integer_power(x, -power)
    if power < 2:
        return x if power else x.like(1)
    half = _integer_power(x, power // 2)
    return half * half * x if power % 2 else half * half


def _convert(x: Value, element: Any) -> Value:
    if element == BIT:
        return x.differs(0)
    if x.element == BIT:
        return x.cast("uitofp" if element == FLOAT else "zext", element)
    if element == FLOAT:
        return x.cast("sitofp", FLOAT)
    result = vector_of(INT, x.lanes)
    return x.b.external(f"llvm.fptosi.sat.{suffix(result)}.{suffix(x.raw.type)}", result, x)


def _max(a: Value, b: Value) -> Value:
    return a.intrinsic("maximum" if a.is_float else "smax", b)


def _min(a: Value, b: Value) -> Value:
    return a.intrinsic("minimum" if a.is_float else "smin", b)


RULES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    # LLVM leaves the last three to the C library, one lane at a time.
    **{
        name: lambda x, *others, name=name: x.intrinsic(name, *others)
        for name in ("sqrt", "floor", "ceil", "sin", "cos", "pow")
    },
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "eq": Value.equals,
    "ne": Value.differs,
    "max": _max,
    "min": _min,
    "clamp": lambda low, x, high: _min(_max(low, x), high),
    "select_n": lambda condition, no, yes: condition.where(yes, no),
    "spread": lambda x: x,
    "abs": lambda x: x.intrinsic("fabs") if x.is_float else _max(x, -x),
    "sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "is_finite": _is_finite,
    "exp": _exp,
    "exp2": _exp2,
    "expm1": lambda x: (x > 20).where(_exp(x), _small_expm1(x)),
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "logistic": _logistic,
    "erf": _erf,
    "erfc": _erfc,
}
