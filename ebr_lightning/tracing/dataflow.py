"""Two sweeps over a tape: what each entry was computed from, and which weights it goes on to."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile

from ebr_lightning.tracing.tape import Entry, Op, Site, Unknown, Weights
from ebr_lightning.tracing.taps import Tap

OUTPUT = "it is an output"
FEEDS_FROZEN = "it is an output that feeds only a separate, frozen network"
GATE = "it is a gate or a scale: name it exactly in `layers` to include it"

_ANY_NETWORK, _AS_SCALE = 1, 2
_IN_PLACE: frozenset[Op] = frozenset()


class Upstream:
    """What each entry was computed from."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.origins: list[tuple[int, ...]] = []
        """The runs of weights that computed it, with no nonlinearity since."""
        self.nearest: list[int | None] = []
        """The last run of weights before it, nonlinearities or not."""
        self.row_moves: list[frozenset[Op]] = []
        """The steps, such as `ROUTE` and `FLIP`, that have moved its rows since the mask was given."""
        self.is_joined: list[bool] = []
        """Whether its rows come from different layers."""
        self.is_trainable: dict[int, bool] = {}
        """For each origin, whether any of its weights takes a gradient."""
        self.ancestors: list[int] = []
        """The weights and reductions before it, as a set of bits."""
        self.pools_of: Counter[int] = Counter()
        """The reductions that read it, as the same bits."""
        self._bits: dict[int, int] = {}
        self._entries = entries
        self._from_batch: set[int] = set()
        self._mask_given_at = -1
        for at, (step, parents) in enumerate(entries):
            self._add(at, step, parents)

    def _add(self, at: int, step: object, parents: tuple[int, ...]) -> None:
        ancestors = 0
        for parent in parents:
            ancestors |= self.ancestors[parent]
        origins = self.origins[parents[0]] if len(parents) == 1 else self._merged(parents)
        nearest = max((found for each in parents if (found := self.nearest[each]) is not None), default=None)
        is_joined = any(self.is_joined[parent] for parent in parents)
        if isinstance(step, Weights) or step is Op.POOL:
            self._bits[at] = 1 << len(self._bits)
            ancestors |= self._bits[at]
        if isinstance(step, Weights):
            # A bias or a norm moves the hyperplanes of the product before it.
            inherited = step.role is not Op.PRODUCT and any(self.is_trainable[each] for each in origins)
            self.is_trainable[at] = step.is_trainable or inherited
            if self._starts_a_layer(step, origins):
                origins, is_joined = (at,), False
            elif step.is_trainable:
                self.is_trainable[max(origins)] = True
        elif isinstance(step, Site) or step in (Op.SOFTMAX, Op.DISCRETE):
            origins, is_joined = (), False
        elif step is Op.JOIN:
            is_joined |= (
                len({self._entries[max(own)][0] for each in parents if (own := self.origins[each])}) > 1
            )
        elif step is Op.POOL and parents:
            self.pools_of[parents[0]] |= self._bits[at]
        self.origins.append(origins)
        self.nearest.append(max(origins) if origins else nearest)
        self.row_moves.append(self._moves(at, step, parents))
        self.is_joined.append(is_joined)
        self.ancestors.append(ancestors)

    def _moves(self, at: int, step: object, parents: tuple[int, ...]) -> frozenset[Op]:
        """Rows are in place again once they meet others that are, as in a residual sum."""
        if step is Op.NEW_MASK:
            self._mask_given_at = at
        # Other operands, such as a table of positions, say nothing of where the batch's rows are.
        from_batch = self._from_batch.intersection(parents)
        if from_batch or step is Op.INPUT:
            self._from_batch.add(at)
        own = [
            self.row_moves[each] if each > self._mask_given_at else _IN_PLACE
            for each in from_batch or parents
        ]
        moves = frozenset.intersection(*own) if own else _IN_PLACE
        if step is Op.FLIP or step is Op.SWAP:
            return moves ^ {step}
        if step is Op.ROUTE or step is Op.SHUFFLE:
            return moves | {step}
        return moves - {Op.ROUTE} if step is Op.SCATTER else moves

    def _merged(self, parents: tuple[int, ...]) -> tuple[int, ...]:
        """The parents' origins, less any that lies behind another: `f(h) + h` has only those of `f`."""
        found = {origin for parent in parents for origin in self.origins[parent]}
        behind = 0
        for origin in found:
            behind |= self.ancestors[origin] & ~self._bits[origin]
        return tuple(sorted(origin for origin in found if not behind & self._bits[origin]))

    def _starts_a_layer(self, weights: Weights, origins: tuple[int, ...]) -> bool:
        """Whether these weights are a new origin. A bias is not, but a hand-written norm module is."""
        if weights.role is not Op.AFFINE or not origins:
            return True
        before = self._entries[max(origins)][0]
        is_leaf = weights.owner is not None and not weights.owner.is_container
        return is_leaf and isinstance(before, Weights) and before.owner is not weights.owner


class Downstream:
    """Which weights each entry goes on to.

    A separate frozen network, such as a perceptual loss, makes its own activations hidden, but not the output
    that feeds it. So each entry has the set of networks that it reaches, as the bits of an integer.
    """

    def __init__(self, entries: Sequence[Entry], upstream: Upstream, ignored: Collection[Tap]) -> None:
        self._networks: dict[str, int] = {"": _ANY_NETWORK}
        paths = [
            step.owner.name.split(".")[:-1] for step, _ in entries if isinstance(step, Weights) and step.owner
        ]
        self._shared_depth = len(
            list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False)))
        )
        """How many modules lie around all the weights, as `self.model` does in a LightningModule."""
        self._direct = direct = [0] * len(entries)
        """The networks that it reaches as features."""
        self._gated = gated = [0] * len(entries)
        """The networks that it reaches only as a factor on other values, or `_AS_SCALE`."""
        pooled = {parents[0] for step, parents in entries if step is Op.POOL and parents}
        self.is_bare = [False] * len(entries)
        """Whether it reaches weights with no known activation, reduction or gate between."""
        self.is_seen = [False] * len(entries)
        """Whether it reaches weights or an activation without passing out of sight."""
        for at in reversed(range(len(entries))):
            step, parents = entries[at]
            to_weights, to_gates, is_bare, is_seen = direct[at], gated[at], self.is_bare[at], self.is_seen[at]
            if isinstance(step, Weights) and _mixes_features(step, parents, entries, at in pooled):
                to_weights, to_gates, is_seen = (to_weights | to_gates) & ~_AS_SCALE, 0, True
                is_bare = step.owner not in ignored
                if step.owner is not None and step.owner not in ignored:
                    to_weights |= _ANY_NETWORK if step.is_trainable else self._network(step.owner)
            elif isinstance(step, Site):
                is_bare, is_seen = False, True
            elif step is Op.DISCRETE:
                to_weights = to_gates = 0
            elif step in (Op.UNSEEN, Op.MISSED):
                is_seen = False
            elif step in (Op.POOL, Op.SOFTMAX):
                is_bare = False
            elif step is Op.SCALE:
                to_weights, to_gates = 0, _AS_SCALE if to_weights or to_gates else 0
            for parent in parents:
                # What goes into `exp` sets a decay or a scale, as a state-space model's step size does.
                is_gate = step in (Op.GATE, Op.SCALE) or (isinstance(step, Unknown) and step.name == "exp")
                if step is Op.MULTIPLY and len(parents) > 1:
                    # Squeeze-excite scales the tensor that it pooled. That shows a gate even on one pixel.
                    is_gate = any(upstream.pools_of[other] & upstream.ancestors[parent] for other in parents)
                    is_gate |= entries[parent][0] is Op.COPIED
                direct[parent] |= 0 if is_gate else to_weights
                gated[parent] |= to_gates | to_weights if is_gate else to_gates
                self.is_bare[parent] |= is_bare and not is_gate
                self.is_seen[parent] |= is_seen

    def role(self, at: int, site: Site, source: Tap) -> str | None:
        """Why the activation at this entry is not hidden, or None."""
        reached = self._direct[at] | (0 if site.kind.may_gate else self._gated[at] & ~_AS_SCALE)
        if reached & (_ANY_NETWORK | self._network(source)):
            return None
        return FEEDS_FROZEN if reached else GATE if self._gated[at] else OUTPUT

    def _network(self, tap: Tap) -> int:
        name = next(iter(tap.name.split(".")[self._shared_depth : -1]), "")
        return self._networks.setdefault(name, _AS_SCALE << len(self._networks))


def _mixes_features(step: Weights, parents: Sequence[int], entries: Sequence[Entry], is_summed: bool) -> bool:
    """`(h * w).sum(-1)` is a product with weights too, spelled in two steps."""
    if step.role is Op.AFFINE:
        return is_summed and any(isinstance(entries[each][0], Site) for each in parents)
    return is_summed or step.role is not Op.MULTIPLY
