"""SIMD vectors whose Python operators write LLVM instructions, so that running a formula compiles it.

Explicit vectors with a masked tail keep narrow and odd widths fast, which a loop vectoriser does not.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES = 16 if "+avx512f" in FEATURES else 8
HAS_FLOAT16 = "+f16c" in FEATURES or TRIPLE.startswith(("aarch64", "arm64"))

BIT, BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
_ELEMENTS = {
    torch.bool: (BYTE, "i8"),
    torch.bfloat16: (SHORT, "i16"),
    torch.float16: (SHORT, "i16"),
    torch.float32: (FLOAT, "f32"),
    torch.float64: (DOUBLE, "f64"),
}


def _arithmetic(on_floats: str, on_integers: str = "", reflected: bool = False) -> Callable[..., "Value"]:
    def operator(self: "Value", other: "Value | float") -> "Value":
        operands = [self.ir, self.like(other).ir][:: -1 if reflected else 1]
        if self.is_integer:
            return self.wrap(getattr(self.builder, on_integers)(*operands))
        # Fused multiply-adds are the only liberty taken, so NaN and infinity behave as in PyTorch.
        return self.wrap(getattr(self.builder, on_floats)(*operands, flags=["contract"]))

    return operator


def _comparison(symbol: str) -> Callable[..., Any]:
    def operator(self: "Value", other: "Value | float") -> "Value":
        compare = self.builder.icmp_signed if self.is_integer else self.builder.fcmp_ordered
        return self.wrap(compare(symbol, self.ir, self.like(other).ir))

    return operator


class Value:
    """A number or a vector of `LANES` numbers, in the function that is being compiled."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir = builder, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.is_integer = isinstance(value.type.element if self.is_vector else value.type, ir.IntType)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", reflected=True)
    __and__, __or__ = _arithmetic("", "and_"), _arithmetic("", "or_")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__, __eq__, __ge__, __gt__ = map(_comparison, ("<", "<=", "==", ">=", ">"))

    def __neg__(self) -> "Value":
        return self.wrap(self.builder.fneg(self.ir))

    def wrap(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def like(self, other: "Value | float") -> "Value":
        """A Python number as a constant of this value's type."""
        if isinstance(other, Value):
            return other
        return self.wrap(ir.Constant(self.ir.type, [other] * LANES if self.is_vector else other))

    def cast(self, instruction: str, element: ir.Type) -> "Value":
        kind = ir.VectorType(element, LANES) if self.is_vector else element
        return self.wrap(getattr(self.builder, instruction)(self.ir, kind))

    def splat(self) -> "Value":
        """This number in every lane."""
        empty = ir.Constant(ir.VectorType(self.ir.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, self.ir, INT(0))
        return self.wrap(self.builder.shuffle_vector(first, empty, ir.VectorType(INT, LANES)(None)))

    def total(self) -> "Value":
        """The sum of the lanes, added in pairs."""
        vector = self
        for level in range(LANES.bit_length() - 1):
            partners = ir.VectorType(INT, LANES)([lane ^ LANES >> level + 1 for lane in range(LANES)])
            vector = vector + self.wrap(self.builder.shuffle_vector(vector.ir, vector.ir, partners))
        return self.wrap(self.builder.extract_element(vector.ir, INT(0)))

    def call(self, name: str, result: ir.Type, *arguments: ir.Value) -> "Value":
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.wrap(self.builder.call(function, arguments))


def where(condition: Value, x: Value | float, y: Value | float) -> Value:
    known = [each for each in (x, y) if isinstance(each, Value)]
    model = known[0] if known else zeros(condition.builder)
    return condition.wrap(condition.builder.select(condition.ir, model.like(x).ir, model.like(y).ir))


def zeros(builder: ir.IRBuilder) -> Value:
    return Value(builder, ir.VectorType(FLOAT, LANES)(None))


def first_lanes(count: Value) -> Value:
    """True in the first `count` lanes."""
    positions = count.wrap(ir.VectorType(INT, LANES)(list(range(LANES))))
    return positions < count.cast("trunc", INT).splat()


class Accumulator:
    """A vector that a loop adds to."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self._builder, self._slot = builder, cgutils.alloca_once_value(builder, zeros(builder).ir)

    def get(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    def add(self, value: Value) -> None:
        self._builder.store((self.get() + value).ir, self._slot)


class Memory:
    """An array at an address. 16-bit floats load as float32. `lanes` limits an access to some lanes."""

    def __init__(self, address: Value, dtype: torch.dtype) -> None:
        self._address, self._builder, self._dtype = address, address.builder, dtype
        self._element, code = _ELEMENTS[dtype]
        self._vector, self._suffix = ir.VectorType(self._element, LANES), f"v{LANES}{code}.p0"

    def get(self, index: Value) -> Value:
        return index.wrap(self._builder.load(self._pointer(index, self._element)))

    def set(self, index: Value, value: Value) -> None:
        self._builder.store(value.ir, self._pointer(index, self._element))

    def load(self, index: Value, lanes: Value | None = None) -> Value:
        pointer, size = self._pointer(index, self._vector), self._dtype.itemsize
        if lanes is None:
            value = index.wrap(self._builder.load(pointer, align=size))
        else:
            arguments = pointer, INT(size), lanes.ir, self._vector(None)
            value = index.call(f"llvm.masked.load.{self._suffix}", self._vector, *arguments)
        if self._dtype == torch.bfloat16:
            return (value.cast("zext", INT) << 16).cast("bitcast", FLOAT)
        if self._dtype == torch.float16:
            return value.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)
        return value

    def store(self, index: Value, value: Value, lanes: Value | None = None) -> None:
        if self._dtype == torch.bfloat16:
            bits = value.cast("bitcast", INT)
            nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            value = where(value == value, nearest_even, 0x7FC0).cast("trunc", SHORT)
        elif self._dtype == torch.float16:
            value = value.cast("fptrunc", ir.HalfType()).cast("bitcast", SHORT)
        pointer, size = self._pointer(index, self._vector), self._dtype.itemsize
        if lanes is None:
            self._builder.store(value.ir, pointer, align=size)
        else:
            index.call(
                f"llvm.masked.store.{self._suffix}", ir.VoidType(), value.ir, pointer, INT(size), lanes.ir
            )

    def prefetch(self, index: Value) -> None:
        """Starts fetching into the cache. An address past the end does no harm."""
        index.call("llvm.prefetch.p0", ir.VoidType(), self._pointer(index, BYTE), INT(0), INT(3), INT(1))

    def _pointer(self, index: Value, kind: ir.Type) -> ir.Value:
        start = self._builder.inttoptr(self._address.ir, self._element.as_pointer())
        return self._builder.bitcast(self._builder.gep(start, [index.ir]), kind.as_pointer())
