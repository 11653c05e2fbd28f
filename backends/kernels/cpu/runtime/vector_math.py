"""exp, log and sqrt on vectors, to about one unit in the last place."""

import math
import platform
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sinkspec.backends.kernels.cpu.runtime.annotations import Simd
from sinkspec.backends.kernels.cpu.runtime.codegen import (
    build_constant,
    define_lowering,
    emit_call,
    get_intrinsic_suffix,
)
from sinkspec.backends.kernels.cpu.runtime.jit import jit_llvm_inline
from sinkspec.backends.kernels.cpu.runtime.simd import minimum
from sinkspec.backends.kernels.cpu.runtime.vector_types import emit_broadcast

INF = math.inf
_LOG2_E = 1 / math.log(2)
_LN2_HIGH = 0.693145751953125  # few enough bits that its multiples are exact
_LN2_LOW = 1.42860682030941723212e-6


class _MathBuilder:
    """Emits arithmetic on one vector type."""

    def __init__(self, builder: Any, vector_type: Any, bit_count: int) -> None:
        self.builder, self.vector_type, self.is_float32 = builder, vector_type, bit_count == 32
        self.integer_type = ir.VectorType(ir.IntType(bit_count), vector_type.count)
        self.finfo = np.finfo(f"float{bit_count}")
        self.mantissa_bits = build_constant(self.integer_type, self.finfo.nmant)

    def to_vector(self, x: Any) -> Any:
        return build_constant(self.vector_type, float(x)) if isinstance(x, int | float) else x

    def emit_intrinsic(self, name: str, *operands: Any) -> Any:
        name = f"llvm.{name}.{get_intrinsic_suffix(self.vector_type)}"
        return emit_call(self.builder, name, self.vector_type, *map(self.to_vector, operands))

    def emit_fma(self, x: Any, y: Any, z: Any) -> Any:
        return self.emit_intrinsic("fmuladd", x, y, z)

    def emit_polynomial(self, x: Any, coefficients: Sequence[float]) -> Any:
        total = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            total = self.emit_fma(total, x, coefficient)
        return total

    def emit_nearest_power(self, x: Any, rate: Any) -> tuple[Any, Any]:
        """The integer nearest to `x * rate`, and 2 to that power."""
        # Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
        bias = self.to_vector(1.5 * 2.0**self.finfo.nmant + (self.finfo.maxexp - 1))
        biased = self.emit_fma(x, rate, bias)
        bits = self.builder.shl(self.builder.bitcast(biased, self.integer_type), self.mantissa_bits)
        return self.builder.fsub(biased, bias), self.builder.bitcast(bits, self.vector_type)

    def get_exp_coefficients(self, rate: float, float32_degree: int) -> list[float]:
        """The series of exp(rate·x) for |rate·x| ≤ log(2) / 2; in float32, economised."""
        series = [rate**k / math.factorial(k) for k in range(14)]
        if not self.is_float32:
            return series
        domain = np.array([-0.5, 0.5]) * math.log(2) / rate
        tail = np.polynomial.Polynomial(series[1:]).convert(domain, np.polynomial.Chebyshev)
        return [1.0, *tail.truncate(float32_degree).convert(kind=np.polynomial.Polynomial).coef]

    def emit_log1p(self, x: Any, bound: float) -> Any:
        """2·atanh(x / (2 + x)), with enough terms for |x| ≤ `bound`."""
        builder = self.builder
        ratio = builder.fdiv(x, builder.fadd(x, self.to_vector(2)))
        term_count = math.ceil(math.log(self.finfo.eps) / (2 * math.log(bound / (2 + bound))) - 0.5)
        series = [2 / (2 * k + 1) for k in range(term_count)]
        return builder.fmul(ratio, self.emit_polynomial(builder.fmul(ratio, ratio), series))


def _define_elementwise(emit_function: Callable[[_MathBuilder, Any], Any]) -> Any:
    @intrinsic
    def apply_elementwise(_: Any, x: Any) -> Any:
        def emit_code(context: Any, builder: Any, value: Any) -> Any:
            return emit_function(_MathBuilder(builder, value.type, x.dtype.bitwidth), value)

        return define_lowering(x, (x,), emit_code)

    return apply_elementwise


@_define_elementwise
def exp(ops: _MathBuilder, x: Any) -> Any:
    """For x that does not overflow. A subnormal result becomes 0, and NaN propagates."""
    power, scale = ops.emit_nearest_power(x, _LOG2_E)
    reduced = ops.emit_fma(power, -_LN2_LOW, ops.emit_fma(power, -_LN2_HIGH, x))
    result = ops.builder.fmul(ops.emit_polynomial(reduced, ops.get_exp_coefficients(1.0, 6)), scale)
    threshold = ops.to_vector(math.ceil(math.log(ops.finfo.tiny)))
    return ops.builder.select(ops.builder.fcmp_ordered("<", x, threshold), ops.to_vector(0), result)


@intrinsic
def _compute_exp2_product(_: Any, x: Any, rate: Any) -> Any:
    """2 to the power `x * rate`."""

    def emit_code(context: Any, builder: Any, x_value: Any, rate_value: Any) -> Any:
        ops = _MathBuilder(builder, x_value.type, x.dtype.bitwidth)
        rate_value = emit_broadcast(context, builder, rate_value, rate, x)
        power, scale = ops.emit_nearest_power(x_value, rate_value)
        reduced = ops.emit_fma(x_value, rate_value, builder.fneg(power))
        coefficients = ops.get_exp_coefficients(math.log(2), 5)
        return builder.fmul(ops.emit_polynomial(reduced, coefficients), scale)

    return define_lowering(x, (x, rate), emit_code)


@_define_elementwise
def _get_underflow_exponent(ops: _MathBuilder, like: Any) -> Any:
    """The exponent whose biased value is 0, so that its power of 2 has the bits of 0."""
    return ops.to_vector(ops.finfo.minexp - 1)


@jit_llvm_inline
def get_decay_constants(eps: Simd) -> tuple[Simd, Simd]:
    rate = -_LOG2_E / eps
    return rate, _get_underflow_exponent(eps) / rate


@jit_llvm_inline
def exp_decay(x: Simd, constants: tuple[Simd, Simd]) -> Simd:
    """exp(−x / eps) where it cannot overflow, to 2 ulp, in a third fewer instructions."""
    rate, underflow_threshold = constants
    return _compute_exp2_product(minimum(underflow_threshold, x), rate)


@_define_elementwise
def log(ops: _MathBuilder, x: Any) -> Any:
    """For positive normal x. Anything else returns an arbitrary finite number."""
    builder, bits = ops.builder, ops.builder.bitcast(x, ops.integer_type)
    shifted = builder.sub(bits, builder.bitcast(ops.to_vector(math.sqrt(0.5)), ops.integer_type))
    power = builder.ashr(shifted, ops.mantissa_bits)
    mantissa = builder.bitcast(
        builder.sub(bits, builder.shl(power, ops.mantissa_bits)), ops.vector_type
    )
    if not ops.is_float32:  # AVX2 converts only 32-bit integers
        power = builder.trunc(power, ir.VectorType(ir.IntType(32), ops.vector_type.count))
    log_mantissa = ops.emit_log1p(builder.fsub(mantissa, ops.to_vector(1)), math.sqrt(2) - 1)
    return ops.emit_fma(builder.sitofp(power, ops.vector_type), math.log(2), log_mantissa)


@_define_elementwise
def log1p(ops: _MathBuilder, x: Any) -> Any:
    """For x from 0 to 1."""
    return ops.emit_log1p(x, 1.0)


@_define_elementwise
def sqrt(ops: _MathBuilder, x: Any) -> Any:
    return ops.emit_intrinsic("sqrt", x)


@intrinsic
def set_flush_mode(_: Any, mode: Any) -> Any:
    """Sets this thread's flush-to-zero bits to those of `mode`, and returns the previous mode.

    A Gibbs kernel at small eps has many subnormal entries, each of which takes some x86 cores
    100 cycles.
    """

    def emit_code(context: Any, builder: Any, requested: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return requested
        register, flush_bits = cgutils.alloca_once(builder, cgutils.int32_t), 0x8040
        emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), register)
        previous = builder.load(register)
        requested = builder.and_(builder.trunc(requested, previous.type), previous.type(flush_bits))
        other_bits = builder.and_(previous, previous.type(~flush_bits))
        builder.store(builder.or_(other_bits, requested), register)
        emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), register)
        return builder.zext(previous, cgutils.intp_t)

    return define_lowering(types.int64, (mode,), emit_code)


# Modes for `set_flush_mode`.
KEEP_SUBNORMALS, FLUSH_SUBNORMALS = 0, -1
