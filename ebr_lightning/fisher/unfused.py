"""Fused functions, written out in plain operations that a `Recording` can see.

Attention and recurrent layers then call `F.linear`, and need no rule of their own.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ebr_lightning._core.private import fused_weight_norm
from ebr_lightning.fisher.norms import weight_norm

# A time step takes the projected input, the projected hidden state and the old state, and gives the new.
Step = Callable[..., list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    write, keep, candidate, read = (from_input + from_hidden).chunk(4, -1)
    cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
    return [read.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> list[Tensor]:
    width = hidden.shape[-1]
    reset, keep = (from_input[:, :-width] + from_hidden[:, :-width]).sigmoid().chunk(2, -1)
    candidate = (from_input[:, -width:] + reset * from_hidden[:, -width:]).tanh()
    return [candidate + keep * (hidden - candidate)]


def _cell(
    step: Step,
    input: Tensor,
    state: Any,
    w_input: Tensor,
    w_hidden: Tensor,
    b_input: Any = None,
    b_hidden: Any = None,
) -> Any:
    """Stands in for `torch.lstm_cell` and its kin."""
    state = [state] if isinstance(state, Tensor) else state
    new = step(
        functional.linear(input, w_input, b_input), functional.linear(state[0], w_hidden, b_hidden), *state
    )
    return new[0] if len(new) == 1 else tuple(new)


def _network(step: Step, input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Stands in for `torch.lstm` and its kin, which take a padded sequence or a packed one."""
    # A packed sequence comes with its batch sizes, which moves `has_biases` one place on.
    if isinstance(arguments[2], bool):
        *arguments, batch_first = arguments  # type: ignore[assignment]
        steps = input.transpose(0, 1) if batch_first else input
        rows, *states = _packed(step, steps.flatten(0, 1), [steps.shape[1]] * len(steps), *arguments)
        output = rows.unflatten(0, steps.shape[:2])
        return output.transpose(0, 1) if batch_first else output, *states
    return _packed(step, input, arguments[0].tolist(), *arguments[1:])


def _packed(
    step: Step,
    rows: Tensor,
    sizes: list[int],
    start: Any,
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Runs every layer and direction, and returns the outputs and the last states.

    `rows` holds each time step in turn, and `sizes` how many sequences are still running at that step.
    """
    start = [start] if isinstance(start, Tensor) else start
    ends: list[list[Tensor]] = []  # The last state of each layer and direction so far.
    count = len(weights) // len(start[0])  # The number of weights that each of those has.
    for layer in range(layers):
        rows, outputs = functional.dropout(rows, dropout, training) if layer else rows, []
        for order in (1, -1)[: 1 + bidirectional]:
            w_input, w_hidden, *rest = weights[len(ends) * count :][:count]
            b_input, b_hidden = rest[:2] if has_biases else (None, None)
            state, hidden = [each[len(ends)] for each in start], []
            for from_input in functional.linear(rows, w_input, b_input).split(sizes)[::order]:
                running = [each[: len(from_input)] for each in state]
                new = step(from_input, functional.linear(running[0], w_hidden, b_hidden), *running)
                if count % 2:  # An LSTM with `proj_size` has one more weight.
                    new[0] = functional.linear(new[0], rest[-1])
                hidden.append(new[0])
                state = [torch.cat([now, old[len(now) :]]) for now, old in zip(new, state, strict=True)]
            outputs.append(torch.cat(hidden[::order]))
            ends.append(state)
        rows = torch.cat(outputs, -1)
    return rows, *map(torch.stack, zip(*ends, strict=True))


def sequence_shape(func: Any, args: tuple) -> tuple[int, ...] | None:
    """The (length, batch size) of what a call of attention or of a recurrent network gets, if it is one."""
    if func is functional.multi_head_attention_forward:
        return args[0].shape[:2] if args and args[0].ndim == 3 else None
    if func.__name__ in _STEPS and isinstance(args[3], bool):
        return args[0].shape[1::-1] if args[-1] else args[0].shape[:2]
    return None


def _without_dispatch(function: Any) -> Callable[..., Any]:
    """A copy of a Python function of torch's that runs its own body.

    The original hands itself whole to the active `TorchFunctionMode`, which then never sees the calls inside.
    """
    names = function.__globals__ | {"has_torch_function": lambda operands: False}
    return types.FunctionType(function.__code__, names, argdefs=function.__defaults__)


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, hidden: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, hidden: [(from_input + from_hidden).relu()],
}
UNFUSED: dict[Any, Callable[..., Any]] = {
    fused_weight_norm: weight_norm,
    functional.multi_head_attention_forward: _without_dispatch(functional.multi_head_attention_forward),
    **{getattr(torch, name): functools.partial(_network, step) for name, step in _STEPS.items()},
    **{getattr(torch, f"{name}_cell"): functools.partial(_cell, step) for name, step in _STEPS.items()},
}
