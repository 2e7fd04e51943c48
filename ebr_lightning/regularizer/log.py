"""What has run since the last penalty."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ebr_lightning.tracing import Node, Site, Tap


class Call:
    """One run of an activation. It holds the sums, or the pre-activations to sum later, or neither."""

    shape: torch.Size
    shape_carrier: Tensor | None = None
    """Set under torch.compile, where a symbolic shape cannot leave a checkpoint but an empty tensor can."""
    sums: Tensor | None = None
    z: Tensor | None = None
    original: Tensor | None = None
    """Tells, with its `version` at the time, whether the pre-activations were overwritten."""
    version = 0
    is_copied = False
    node: Node | None = None
    deferred = False
    obstacle: str | None = None
    """Why it cannot be penalized."""
    sources_before = 0

    def __init__(self, site: Site) -> None:
        self.site = site
        self.key = site.key

    @property
    def width(self) -> int:
        return self.shape[self.site.neuron_dim]

    @property
    def rows(self) -> int:
        return self.shape.numel() // max(self.width, 1)

    def compiled_node(self) -> Node | None:
        """The compiled graph's node or, if the backend left autograd alone, that of the pre-activations."""
        node = None if self.sums is None else self.sums.grad_fn
        while node is not None and node.name().startswith(("Clone", "ApplyTemplate")):
            node = node.next_functions[0][0]
        return node


Event = Call | tuple[Tap, Node | None]
"""An activation, or a source and the node of its output."""


class Log:
    def __init__(self) -> None:
        # A linked list, newest first. torch.compile would guard on the length of a Python list.
        self.head: tuple | None = None
        self._first_key: tuple | None = None
        self._passes: list[tuple[Call, RemovableHandle]] = []

    def drain(self) -> list[Event]:
        """Everything, oldest first."""
        events = self._cut_back_to(None)
        for _, handle in self._passes:
            handle.remove()
        self._first_key, self._passes = None, []
        return events

    def drop_when_freed(self, call: Call, node: Node) -> None:
        """A pass that goes to backward without a penalty must neither pile up nor join the next one."""
        self._first_key = self._first_key or call.key
        if call.key == self._first_key:  # the first layer again, so a new pass
            self._passes.append((call, node.register_prehook(functools.partial(self._drop_pass, call))))

    def drop_recomputed(self, check: Callable[[list[Event]], None]) -> None:
        """Call in backward. Compiled code cannot tell that it is being recomputed, and logs again."""
        head = self.head
        torch.autograd.Variable._execution_engine.queue_callback(lambda: check(self._cut_back_to(head)))

    def _drop_pass(self, first: Call, gradients: object) -> None:
        starts = [call for call, _ in self._passes]
        if torch._C._autograd._get_current_graph_task_keep_graph() or first not in starts:
            return
        self._passes.pop(starts.index(first))[1].remove()
        events, is_inside = self._cut_back_to(None), False
        for event in events if self._passes else ():
            is_inside = event is first or (is_inside and event not in starts)
            if not is_inside:
                self.head = event, self.head
        self._first_key = self._first_key if self._passes else None

    def _cut_back_to(self, head: tuple | None) -> list[Event]:
        events = []
        while self.head is not None and self.head is not head:
            event, self.head = self.head
            events.append(event)
            if isinstance(event, Call) and event.shape_carrier is not None:
                event.shape = event.shape_carrier.shape[1:]
        return events[::-1]
