"""SIMD vectors for Numba, whose own vectorizer does not keep a block of sums in registers.

Inside a ``compiled`` function, a vector takes ``+ - * /`` with another or with a number.
Arrays are C-contiguous and indexed by flat position. Only ``NUMBA_BOUNDSCHECK=1`` checks bounds.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = numba.config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16  # LLVM splits a vector over as many registers as it takes
# Sums in flight: enough to keep two multipliers busy, and few enough to stay in registers.
TILE = 6
# How many neighbours share each pixel that is read. With AVX-512 a core can multiply two vectors in
# the time that it reads one pixel into a vector; with less, a single vector is that much work.
SPAN = 2 if "+avx512f" in _FEATURES else 1

Function = TypeVar("Function", bound=Callable[..., Any])
# Without reference counts, passing an array costs nothing; in return, none can be made.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "_nrt": False}


def compiled(function: Callable[..., Any]) -> Any:
    """A function that only other compiled ones call."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@cache
def _digest(folder: Path) -> str:
    sources = b"".join(path.read_bytes() for path in (Path(__file__), *sorted(folder.glob("*.py"))))
    return hashlib.sha256(sources + bytes(bool(numba.config.BOUNDSCHECK))).hexdigest()[:12]


def entry(function: Function) -> Function:
    """A compiled function that Python calls. Its machine code is kept on disk."""
    # Numba notices a change only in the function's own file, but files its code by this name.
    function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # there is no folder that can be written to
        return cast(Function, numba.njit(**_OPTIONS)(function))


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


SINGLE, DOUBLE = Vector(types.float32), Vector(types.float64)
_INT = ir.IntType(32)


def _constant(element: Any, values: Any) -> Any:
    values = values if isinstance(values, list) else [values] * LANES
    return ir.Constant(ir.VectorType(element, LANES), values)


def _spread(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, lanes), None))


def _as(context: Any, builder: Any, value: Any, have: Any, want: Vector) -> Any:
    """A number or a vector, as a vector of the wanted precision."""
    if not isinstance(have, Vector):
        return _spread(builder, context.cast(builder, value, have, want.dtype))
    if have == want:
        return value
    convert = builder.fpext if want == DOUBLE else builder.fptrunc
    return convert(value, context.get_value_type(want))


def _widest(*kinds: Any) -> Vector | None:
    return DOUBLE if DOUBLE in kinds else SINGLE if SINGLE in kinds else None


def _lanewise(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    type_callable(function)(lambda _: lambda first, second: _widest(first, second))

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_as(context, builder, *p, signature.return_type) for p in pairs))

    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(lower)


def larger(first: Any, second: Any) -> Any:
    """Lane by lane; for compiled code only."""


_FUSE = ("contract",)
for _function in (operator.add, operator.iadd):
    _lanewise(_function, lambda builder, a, b: builder.fadd(a, b, flags=_FUSE))
_lanewise(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSE))
_lanewise(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSE))
_lanewise(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_lanewise(larger, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _operation(result: Any, kinds: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """What an ``intrinsic`` returns, for ``emit(context, builder, *values)``."""
    return result(*kinds), lambda context, builder, _, values: emit(context, builder, *values)


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return context.make_array(kind)(context, builder, array).data


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    array = context.make_array(kind)(context, builder, array)
    if context.enable_boundscheck:
        for lane in (0, LANES - 1):
            at = builder.add(index, index.type(lane))
            cgutils.do_boundscheck(context, builder, at, array.nitems)
    vector = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    return builder.bitcast(builder.gep(array.data, [index]), vector.as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """A vector in the array's precision. Bytes become float32."""
    is_float = isinstance(array.dtype, types.Float)

    def emit(context: Any, builder: Any, values: Any, at: Any) -> Any:
        vector = builder.load(_vector_at(context, builder, array, values, at), align=1)
        return vector if is_float else builder.uitofp(vector, context.get_value_type(SINGLE))

    return _operation(Vector(array.dtype) if is_float else SINGLE, (array, types.intp), emit)


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a vector, or a number to every lane, in the array's precision."""

    def emit(context: Any, builder: Any, values: Any, at: Any, new: Any) -> None:
        new = _as(context, builder, new, value, Vector(array.dtype))
        builder.store(new, _vector_at(context, builder, array, values, at), align=4)

    return _operation(types.void, (array, types.intp, value), emit)


@intrinsic
def single(_: Any, value: Any) -> Any:
    """A number in every lane, or a vector, in float32."""
    return _operation(SINGLE, (value,), lambda c, b, v: _as(c, b, v, value, SINGLE))


@intrinsic
def root(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, values: Any) -> Any:
        kind = ir.FunctionType(values.type, [values.type])
        name = f"llvm.sqrt.v{LANES}f32"
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [values])

    return _operation(SINGLE, (SINGLE,), emit)


@intrinsic
def where_above(_: Any, first: Any, second: Any, then: Any, otherwise: Any) -> Any:
    """``then`` in the lanes where ``first > second``."""
    kinds = (first, second, then, otherwise)

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        a, b, yes, no = (_as(context, builder, *p, first) for p in zip(values, kinds, strict=True))
        return builder.select(builder.fcmp_ordered(">", a, b), yes, no)

    return _operation(first, kinds, emit)


@intrinsic
def keep_first(_: Any, count: Any, vector: Any, others: Any) -> Any:
    """The first ``count`` lanes of a vector, and the number ``others`` in the rest."""

    def emit(context: Any, builder: Any, length: Any, values: Any, rest: Any) -> Any:
        lanes = _constant(_INT, list(range(LANES)))
        kept = builder.icmp_signed("<", lanes, _spread(builder, length))
        return builder.select(kept, values, _as(context, builder, rest, others, vector))

    return _operation(vector, (types.int32, vector, others), emit)


@intrinsic
def lanes_above(_: Any, vector: Any, bound: Any) -> Any:
    """A whole number with a bit for each lane."""

    def emit(context: Any, builder: Any, values: Any, least: Any) -> Any:
        above = builder.fcmp_ordered(">", values, _as(context, builder, least, bound, vector))
        return builder.zext(builder.bitcast(above, ir.IntType(LANES)), ir.IntType(64))

    return _operation(types.int64, (vector, bound), emit)


@intrinsic
def count_bits(_: Any, bits: Any) -> Any:
    return _operation(types.int64, (types.int64,), lambda _, builder, value: builder.ctpop(value))


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Begin to read an element from memory. It may lie past the end."""

    def emit(context: Any, builder: Any, values: Any, at: Any) -> None:
        address = builder.gep(_data(context, builder, array, values), [at])
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        address = builder.bitcast(address, cgutils.voidptr_t)
        builder.call(function, [address, _INT(0), _INT(2), _INT(1)])

    return _operation(types.void, (array, types.intp), emit)


def _across_lanes(join: Callable[[Any, Any, Any], Any]) -> Any:
    def emit(_: Any, builder: Any, values: Any) -> Any:
        for step in (LANES >> halving for halving in range(1, LANES.bit_length())):
            partners = _constant(_INT, [lane ^ step for lane in range(LANES)])
            values = join(builder, values, builder.shuffle_vector(values, values, partners))
        return builder.extract_element(values, _INT(0))

    return intrinsic(lambda _, vector: _operation(vector.dtype, (vector,), emit))


total = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
largest = _across_lanes(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """Of float32 lanes from -80 to 80, as a power of two times a Taylor series."""

    def emit(_: Any, builder: Any, values: Any) -> Any:
        def number(value: float) -> Any:
            return _constant(ir.FloatType(), value)

        powers = builder.fmul(values, number(1 / math.log(2)))
        rounder = number(1.5 * 2**23 + 127)  # leaves the biased exponent in the last bits
        rounded = builder.fadd(powers, rounder)
        rest = builder.fsub(powers, builder.fsub(rounded, rounder))
        series, *others = (number(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
        for term in others:
            series = builder.fadd(builder.fmul(series, rest, flags=_FUSE), term, flags=_FUSE)
        bits = builder.shl(
            builder.bitcast(rounded, ir.VectorType(_INT, LANES)), _constant(_INT, 23)
        )
        return builder.fmul(series, builder.bitcast(bits, values.type))

    return _operation(SINGLE, (SINGLE,), emit)


@intrinsic
def log(_: Any, vector: Any) -> Any:
    """Of positive, normal float32 lanes, from the exponent and a series in the mantissa."""

    def emit(_: Any, builder: Any, values: Any) -> Any:
        def number(value: float) -> Any:
            return _constant(ir.FloatType(), value)

        bits, shift = builder.bitcast(values, ir.VectorType(_INT, LANES)), _constant(_INT, 23)
        powers = builder.ashr(builder.sub(bits, _constant(_INT, 0x3F3504F3)), shift)  # 0.5 ** 0.5
        rest = builder.bitcast(builder.sub(bits, builder.shl(powers, shift)), values.type)
        odd = builder.fdiv(builder.fsub(rest, number(1)), builder.fadd(rest, number(1)))
        series, square = number(2 / 9), builder.fmul(odd, odd)
        for n in (7, 5, 3, 1):
            series = builder.fadd(builder.fmul(series, square), number(2 / n))
        whole = builder.fmul(builder.sitofp(powers, values.type), number(math.log(2)))
        return builder.fadd(whole, builder.fmul(series, odd))

    return _operation(SINGLE, (SINGLE,), emit)


def _tile_of_sums(lanes: int, span: int) -> Any:
    """``span * TILE`` vectors. Number ``span * t + k`` is the sum over ``k <= n < count`` of

    ``pixels[outer[o + t] + inner[i + n]] * load(vectors, v + (n - k) * LANES)``.
    Only the first ``lanes`` are computed; the others are zero.
    """
    part, result = ir.VectorType(ir.FloatType(), lanes), types.UniTuple(SINGLE, span * TILE)
    zeros = ir.Constant(part, [0.0] * lanes)

    def sums_of(
        _: Any,
        pixels: Any,
        outer: Any,
        o: Any,
        inner: Any,
        i: Any,
        count: Any,
        vectors: Any,
        v: Any,
    ) -> Any:
        index = types.intp
        kinds = (pixels, outer, index, inner, index, index, vectors, index)

        def emit(context: Any, builder: Any, *values: Any) -> Any:
            def array_from(place: int) -> Any:
                data = _data(context, builder, kinds[place], values[place])
                return builder.gep(data, [values[place + 1]])

            def offset(offsets: Any, at: Any) -> Any:
                return builder.sext(builder.load(builder.gep(offsets, [at])), number)

            image = _data(context, builder, pixels, values[0])
            outers, inners, factors = map(array_from, (1, 3, 6))
            length, number = values[5], values[5].type
            starts = [builder.gep(image, [offset(outers, number(t))]) for t in range(TILE)]
            last, *sums = (
                cgutils.alloca_once_value(builder, zeros) for _ in range(span * TILE + 1)
            )
            with cgutils.for_range(builder, length) as loop:
                step = offset(inners, loop.index)
                at = builder.gep(factors, [builder.mul(loop.index, number(LANES))])
                new = builder.load(builder.bitcast(at, part.as_pointer()), align=4)
                recent = [new, builder.load(last)][:span]
                builder.store(new, last)
                for t, start in enumerate(starts):
                    pixel = _spread(builder, builder.load(builder.gep(start, [step])), lanes)
                    for factor, own in zip(recent, sums[span * t :], strict=False):
                        product = builder.fmul(pixel, factor, flags=_FUSE)
                        builder.store(builder.fadd(builder.load(own), product, flags=_FUSE), own)
            widen = _constant(_INT, list(range(LANES)))
            whole = [builder.shuffle_vector(builder.load(own), zeros, widen) for own in sums]
            return context.make_tuple(builder, result, whole)

        return _operation(result, kinds, emit)

    # Code on disk is linked by the names of its arguments' types, and a tile is such an argument.
    sums_of.__name__ += f"_{lanes}_{span}"
    return intrinsic(sums_of)


singles, narrow_singles, pairs, narrow_pairs = (
    _tile_of_sums(lanes, span) for span in (1, 2) for lanes in (LANES, LANES // 2)
)
