"""JAX's elementwise primitives as MLIR operations on 32-bit scalars and booleans."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

# Each table maps a primitive's name to a function of its operands.
type Rules = dict[str, Callable[..., ir.Value]]


def get_type(dtype: np.dtype) -> ir.Type:
    return mgpu.utils.dtype_to_ir_type(dtype)


def make_constant(value: np.ndarray | np.generic) -> ir.Value:
    return mgpu.c(value.item(), get_type(value.dtype))


def _call_intrinsic(name: str, *operands: ir.Value, result: ir.Type | None = None) -> ir.Value:
    return llvm.call_intrinsic(result or operands[0].type, f"llvm.{name}", operands, [], [])


def prevent_fma(value: ir.Value) -> ir.Value:
    is_float = isinstance(value.type, ir.FloatType)
    return _call_intrinsic("arithmetic.fence", value) if is_float else value


def _make_float(value: float) -> ir.Value:
    return make_constant(np.float32(value))


def _divide(left: ir.Value, right: ir.Value) -> ir.Value:
    """Refine the approximate quotient once, which makes it exact if a float32 can be."""
    inverse = _call_intrinsic("nvvm.rcp.approx.ftz.f", right)
    rough = arith.mulf(left, inverse)
    refined = math.fma(math.fma(arith.negf(rough), right, left), inverse, rough)
    return arith.select(arith.cmpf(arith.CmpFPredicate.UNO, refined, refined), rough, refined)


def _compute_float_sign(x: ir.Value) -> ir.Value:
    is_nonzero = arith.cmpf(arith.CmpFPredicate.ONE, x, _make_float(0))
    return arith.select(is_nonzero, math.copysign(_make_float(1), x), x)


def _compute_logistic(x: ir.Value) -> ir.Value:
    return _divide(_make_float(1), arith.addf(_make_float(1), math.exp(arith.negf(x))))


def _list_comparisons(compare: Callable[..., ir.Value], predicates: Any, names: str) -> Rules:
    return {
        name: functools.partial(compare, getattr(predicates, predicate))
        for name, predicate in zip(("eq", "ne", "lt", "le", "gt", "ge"), names.split(), strict=True)
    }


def _with_flags(operation: Callable[..., ir.Value], name: str, flags: str) -> Callable[..., Any]:
    return lambda *operands: operation(*operands, **{name: ir.Attribute.parse(flags)})


def _allow_fma(operation: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    return _with_flags(operation, "fastmath", "#arith.fastmath<contract>")


def _assume_no_overflow(operation: Callable[..., ir.Value]) -> Callable[..., ir.Value]:
    """This lets constant terms of an index move into an instruction's address."""
    return _with_flags(operation, "overflow_flags", "#arith.overflow<nsw>")


def _make_integer(value: int, like: ir.Value) -> ir.Value:
    return mgpu.c(value, like.type)


FLOAT_RULES: Rules = {
    "add": _allow_fma(arith.addf),
    "sub": _allow_fma(arith.subf),
    "mul": _allow_fma(arith.mulf),
    "div": _divide,
    "neg": arith.negf,
    "abs": math.absf,
    "sign": _compute_float_sign,
    "max": arith.maximumf,
    "min": arith.minimumf,
    "sqrt": functools.partial(_call_intrinsic, "nvvm.sqrt.approx.ftz.f"),
    "pow": math.powf,
    "logistic": _compute_logistic,
    "is_finite": lambda x: arith.cmpf(arith.CmpFPredicate.OLT, math.absf(x), _make_float(np.inf)),
    **{
        name: getattr(math, name)
        for name in [
            "rsqrt",
            "cbrt",
            "log",
            "log1p",
            "exp",
            "exp2",
            "expm1",
            "tanh",
            "erf",
            "floor",
            "ceil",
        ]
    },
    **_list_comparisons(arith.cmpf, arith.CmpFPredicate, "OEQ UNE OLT OLE OGT OGE"),
}
UNSIGNED_RULES: Rules = {
    "add": arith.addi,
    "sub": arith.subi,
    "mul": arith.muli,
    "div": arith.divui,
    "rem": arith.remui,
    "neg": lambda x: arith.subi(_make_integer(0, x), x),
    "sign": lambda x: arith.minui(x, _make_integer(1, x)),
    "max": arith.maxui,
    "min": arith.minui,
    "and": arith.andi,
    "or": arith.ori,
    "xor": arith.xori,
    "not": lambda x: arith.xori(x, _make_integer(-1, x)),
    "shift_left": arith.shli,
    "shift_right_logical": arith.shrui,
    "shift_right_arithmetic": arith.shrsi,
    **_list_comparisons(arith.cmpi, arith.CmpIPredicate, "eq ne ult ule ugt uge"),
}
SIGNED_RULES: Rules = UNSIGNED_RULES | {
    "add": _assume_no_overflow(arith.addi),
    "mul": _assume_no_overflow(arith.muli),
    "div": arith.divsi,
    "rem": arith.remsi,
    "abs": math.absi,
    "sign": lambda x: arith.maxsi(arith.minsi(x, _make_integer(1, x)), _make_integer(-1, x)),
    "max": arith.maxsi,
    "min": arith.minsi,
    **_list_comparisons(arith.cmpi, arith.CmpIPredicate, "eq ne slt sle sgt sge"),
}
RULES = {"f": FLOAT_RULES, "i": SIGNED_RULES, "u": UNSIGNED_RULES, "b": UNSIGNED_RULES}


def emit_primitive(
    name: str, operands: Sequence[ir.Value], dtypes: Sequence[np.dtype], **params: Any
) -> ir.Value:
    """Emit one primitive. `dtypes` are those of the operands, then the result's."""
    first, rules = operands[0], RULES[dtypes[0].kind]
    match name:
        case "select_n":
            return _select_case(first, operands[1:])
        case "convert_element_type":
            return _convert(first, dtypes[0], dtypes[1])
        case "bitcast_convert_type":
            return arith.bitcast(get_type(dtypes[1]), first)
        case "clamp":
            return rules["min"](rules["max"](operands[1], first), operands[2])
        case "round":
            return (math.roundeven if params["rounding_method"] else math.round)(first)
        case "square":
            return rules["mul"](first, first)
        case "integer_pow":
            return _raise_to_power(first, dtypes[0], params["y"])
        case "pow":
            return rules["pow"](first, _convert(operands[1], dtypes[1], dtypes[0]))
    if name not in rules:
        raise NotImplementedError(f"a GPU thread has no {name} of {dtypes[0]}")
    return rules[name](*operands)


def _select_case(which: ir.Value, cases: Sequence[ir.Value]) -> ir.Value:
    result = cases[0]
    for index, case in enumerate(cases[1:], 1):
        is_earlier = arith.cmpi(arith.CmpIPredicate.ult, which, _make_integer(index, which))
        result = arith.select(is_earlier, result, case)
    return result


def _convert(value: ir.Value, old: np.dtype, new: np.dtype) -> ir.Value:
    new_type = get_type(new)
    if value.type == new_type:
        return value
    if new.kind == "b":
        return RULES[old.kind]["ne"](value, make_constant(old.type(0)))
    if new.kind == "f":
        return (arith.sitofp if old.kind == "i" else arith.uitofp)(new_type, value)
    if old.kind == "b":
        return arith.extui(new_type, value)
    return _call_intrinsic(f"fpto{'s' if new.kind == 'i' else 'u'}i.sat", value, result=new_type)


def _raise_to_power(base: ir.Value, dtype: np.dtype, exponent: int) -> ir.Value:
    rules, one = RULES[dtype.kind], make_constant(dtype.type(1))
    if exponent <= 0:
        return rules["div"](one, _raise_to_power(base, dtype, -exponent)) if exponent else one
    if exponent == 1:
        return base
    power = _raise_to_power(rules["mul"](base, base), dtype, exponent // 2)
    return rules["mul"](power, base) if exponent % 2 else power
