"""`Listener`: how the penalty, the monitors and centering each take what they need from an activation."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ebr_lightning.tracing.activations import Kind
from ebr_lightning.tracing.tape import Site, Tape
from ebr_lightning.tracing.taps import Tap

Activate = Callable[[Tensor], Any]
Keep = Callable[[Tape, Tensor], Any]


class Form(NamedTuple):
    """How a tensor holds one call of an activation."""

    is_sums: bool
    """Whether it holds each neuron's evidence, summed over the rows, in place of the pre-activations."""
    start: int | None = None
    """If it holds several calls side by side: where this one's neurons start."""
    position: int = 0
    """If a compiled graph gave it: which of the graph's outputs it is."""


class Listener:
    """Keeps what it needs of each activation. By default it keeps nothing.

    `watcher` is the `Watcher` of the thread in which the activation runs.
    """

    sees_no_grad = False
    """Whether passes without gradients count."""

    def is_listening(self) -> bool:
        """Whether a pass that begins now counts."""
        return True

    def pass_begins(self, watcher: Any) -> None:
        """Called before a pass that counts is added to the watcher's tape."""

    def activation(
        self, watcher: Any, site: Site, source: Tap | None, z: Tensor, activate: Activate
    ) -> tuple[Any, Any]:
        """Runs an activation whose neurons are known. Returns its output, and the call's `kept`."""
        return activate(z), None

    def shortcut(self, kept: Any) -> Keep | None:
        """A quicker way to get `kept` from the tape and `z`, for when the same call comes in a later step."""
        return None

    def recomputed(self, watcher: Any, kind: Kind, z: Tensor, activate: Activate) -> Any:
        """Runs an activation again for a checkpoint, in backward."""
        return activate(z)

    def exported(self, tape: Tape, place: object, tensor: Tensor, form: Form, gauge: Any) -> Any:
        """The `kept` of an activation in a compiled graph, which has handed out `tensor` for it.

        `place` stands for the activation in the graph. `gauge` is None, or a copy of `Tracer.gauge` and the
        activation's index in it.
        """

    def recomputed_graph(self) -> None:
        """Called when a checkpoint has run a compiled graph again, in backward."""
