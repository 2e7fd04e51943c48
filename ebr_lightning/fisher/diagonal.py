"""The diagonal of the Fisher matrix and its trace, both exact however the weights are shared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from ebr_lightning.fisher.gradients import Pass
from ebr_lightning.fisher.layer import Layer, parts, summed_squares
from ebr_lightning.fisher.matrices import Norms, diagonal_norms
from ebr_lightning.fisher.padding import Padding
from ebr_lightning.fisher.structure import Structure, of_kind
from ebr_lightning.fisher.weights import Weight, layer_of, may_overlap


def squared_gradients(passes: Iterable[Pass], summed: bool) -> Iterator[tuple[Weight, Tensor]]:
    """Terms that add up to each weight's squared per-example gradients, summed over samples and passes.

    With `summed`, each term is also summed over the weight's entries.
    """
    pooled: dict[Layer, Tensor] = {}
    for gradients in passes:
        by_layer = {layer: layer.g(each) for layer, each in gradients}
        tied = _tied(by_layer)
        for name, uses in tied.items():
            yield _squares_of_tied(name, uses, by_layer, summed)
        for layer, g in by_layer.items():
            roles = [role for role, weight in layer.weights.items() if weight.name not in tied]
            # A weight that is applied once to each sample needs only the sum of g^2 over the passes, which is
            # pooled in place and meets the inputs at the end. Any other is squared pass by pass.
            if g.shape[2] > 1 or g.requires_grad or len(roles) < len(layer.weights):
                yield from ((layer.weights[role], layer.squares(role, g, summed)) for role in roles)
            elif layer in pooled:
                pooled[layer].addcmul_(g, g)
            else:
                pooled[layer] = g.square()
    for layer, squares in pooled.items():
        yield from (
            (weight, layer.from_squares(role, squares, summed)) for role, weight in layer.weights.items()
        )


def _tied(layers: Iterable[Layer]) -> dict[str, list[tuple[Layer, str]]]:
    """The parameters whose entries several layers use, each with its list of (layer, role)."""
    uses = defaultdict(list)
    for layer in layers:
        for role, weight in layer.weights.items():
            uses[weight.name].append((layer, role))
    return {name: each for name, each in uses.items() if may_overlap([layer.weights[r] for layer, r in each])}


def _squares_of_tied(
    name: str, uses: Sequence[tuple[Layer, str]], by_layer: Mapping[Layer, Tensor], summed: bool
) -> tuple[Weight, Tensor]:
    """A tied parameter's gradients from all its uses are added before they are squared."""
    first, first_role = uses[0]
    shape = first.weights[first_role].parameter_shape

    def per_example(part: slice) -> Tensor:
        rows = by_layer[first].new_zeros(len(by_layer[first][part]), shape.numel())
        for layer, role in uses:
            layer.weights[role].within(rows).add_(layer.per_example(role, by_layer[layer], part))
        return rows.view(-1, *shape)

    return Weight.whole(name, shape), summed_squares(
        map(per_example, parts(by_layer[first], shape.numel())), summed
    )


class Diagonal(Structure):
    """Keeps "diagonal/<parameter>", in the parameter's shape."""

    def add(self, layers: list[Layer], passes: Iterable[Pass], padding: Padding) -> None:
        for weight, term in squared_gradients(passes, summed=False):
            key = f"diagonal/{weight.name}"
            if weight.is_whole:
                self.add_to(key, term)
            else:
                weight.within(self.slot(key, weight.parameter_shape, term).view(-1)).add_(term)

    @staticmethod
    def blocks(sums: Mapping[str, Tensor]) -> list[tuple[str, Norms]]:
        return [(layer_of(name), diagonal_norms(each)) for name, each in of_kind(sums, "diagonal").items()]


class Trace(Diagonal):
    """Keeps only the sum of each parameter's diagonal."""

    reported = ("trace",)  # type: ignore[assignment]

    def add(self, layers: list[Layer], passes: Iterable[Pass], padding: Padding) -> None:
        for weight, term in squared_gradients(passes, summed=True):
            self.add_to(f"diagonal/{weight.name}", term)
