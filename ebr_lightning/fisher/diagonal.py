"""The diagonal of the Fisher matrix and its trace, both exact however the weights are shared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from ebr_lightning.fisher.gradients import Pass
from ebr_lightning.fisher.layer import Layer, parts, total
from ebr_lightning.fisher.matrices import Norms, diagonal_norms
from ebr_lightning.fisher.structure import Structure, of_kind
from ebr_lightning.fisher.weights import Weight, layer_of, may_overlap


def squared_gradients(passes: Iterable[Pass], summed: bool) -> Iterator[tuple[Weight, Tensor]]:
    """Terms of each weight's squared per-example gradients. With `summed`, only the sum of each term."""
    pooled: dict[Layer, Tensor] = {}
    for gradients in passes:
        by_layer = {layer: layer.g(each) for layer, each in gradients}
        tied = _tied(by_layer)
        for name, uses in tied.items():
            weight, squares = _squares_of_tied(name, uses, by_layer)
            yield weight, squares.sum() if summed else squares
        for layer, g in by_layer.items():
            roles = [role for role, weight in layer.weights.items() if weight.name not in tied]
            if g.shape[2] > 1 or g.requires_grad or len(roles) < len(layer.weights):
                yield from _terms(layer, roles, g, summed)
            elif layer in pooled:
                pooled[layer].addcmul_(g, g)
            else:  # A weight that is used once a sample needs only the sum of g^2 over the passes.
                pooled[layer] = g.square()
    for layer, squares in pooled.items():
        yield from _terms(layer, layer.weights, squares.sqrt_(), summed)


def _terms(layer: Layer, roles: Iterable[str], g: Tensor, summed: bool) -> Iterator[tuple[Weight, Tensor]]:
    return ((layer.weights[role], (layer.trace if summed else layer.squares)(role, g)) for role in roles)


def _tied(layers: Iterable[Layer]) -> dict[str, list[tuple[Layer, str]]]:
    """The parameters that several layers use, with each (layer, role). Their gradients add up first."""
    uses = defaultdict(list)
    for layer in layers:
        for role, weight in layer.weights.items():
            uses[weight.name].append((layer, role))
    return {name: each for name, each in uses.items() if may_overlap([layer.weights[r] for layer, r in each])}


def _squares_of_tied(
    name: str, uses: Sequence[tuple[Layer, str]], by_layer: Mapping[Layer, Tensor]
) -> tuple[Weight, Tensor]:
    first, first_role = uses[0]
    shape = first.weights[first_role].parameter_shape

    def squares(part: slice) -> Tensor:
        rows = by_layer[first].new_zeros(len(by_layer[first][part]), shape.numel())
        for layer, role in uses:
            layer.weights[role].within(rows).add_(layer.per_example(role, by_layer[layer], part))
        return rows.square().sum(0)

    return Weight.whole(name, shape), total(map(squares, parts(first.samples, shape.numel()))).view(shape)


class Diagonal(Structure):
    def add(self, layers: list[Layer], passes: Iterable[Pass], masks: list[Tensor]) -> None:
        for weight, term in squared_gradients(passes, summed=False):
            diagonal = self.slot(f"diagonal/{weight.name}", weight.parameter_shape, term)
            weight.within(diagonal.view(-1)).add_(term)

    @staticmethod
    def blocks(sums: Mapping[str, Tensor]) -> list[tuple[str, Norms]]:
        return [(layer_of(name), diagonal_norms(each)) for name, each in of_kind(sums, "diagonal").items()]


class Trace(Diagonal):
    reported = ("trace",)  # type: ignore[assignment]

    def add(self, layers: list[Layer], passes: Iterable[Pass], masks: list[Tensor]) -> None:
        for weight, term in squared_gradients(passes, summed=True):
            self.add_to(f"diagonal/{weight.name}", term)
