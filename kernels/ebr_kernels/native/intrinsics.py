"""What `loops` needs that Numba's Python lacks: raw memory, indirect calls, and the code of `strips`."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ebr_kernels.native.vectors import Value


@intrinsic
def pointer(typing_context: Any, address: Any, element: Any) -> tuple:
    """The array of `element` at an address."""
    result = types.CPointer(element.dtype)

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, element), write


@intrinsic
def call_function(typing_context: Any, address: Any, numbers: Any) -> tuple:
    """Calls the C function at an address, with a tuple of arguments, and ignores what it returns."""

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        values = cgutils.unpack_tuple(builder, arguments[1])
        function = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(arguments[0], function.as_pointer()), values)

    return types.void(address, numbers), write


def reader(record: Any) -> Any:
    """Makes a function for Numba that takes an address, and returns the `record` that was packed there."""
    fields = [types.float64 if kind is float else types.int64 for kind in record.__annotations__.values()]
    result = types.BaseTuple.from_types(fields, record)

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(result).as_pointer()))

    return intrinsic(lambda typing_context, address: (result(address), write))


def emitted(function: Callable[..., Any], results: int = 0) -> Any:
    """Lets Numba's code call a function of `strips`, whose instructions are written in at the call.

    The function takes `Value`s, or named tuples of them, and returns `results` float64 values.
    """
    result = types.UniTuple(types.float64, results) if results else types.void

    def write(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
        def wrapped(kind: Any, value: ir.Value) -> Any:
            if not isinstance(kind, types.BaseNamedTuple):
                return Value(builder, value)
            return kind.instance_class(*map(wrapped, kind, cgutils.unpack_tuple(builder, value)))

        returned = function(*map(wrapped, signature.args[0], cgutils.unpack_tuple(builder, arguments[0])))
        return context.make_tuple(builder, result, [each.ir for each in returned]) if results else None

    def declare(typing_context: Any, *arguments: Any) -> tuple:
        return result(types.StarArgTuple.from_types([types.unliteral(each) for each in arguments])), write

    return intrinsic(declare)
