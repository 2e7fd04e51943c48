"""The diagonal of the Fisher matrix and its trace, both exact however the weights are shared."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from ebr_lightning.fisher.layer import Layer, summed_squares
from ebr_lightning.fisher.matrices import Norms, diagonal_norms, side_by_side
from ebr_lightning.fisher.recording import Recording
from ebr_lightning.fisher.structure import Passes, Structure, layer_of, of_kind


def uses_by_parameter(
    gradients: Iterable[tuple[Layer, Tensor]],
) -> dict[nn.Parameter, list[tuple[Layer, str, Tensor]]]:
    """Each parameter's (layer, role, g). A tied weight has several, whose gradients add before squaring."""
    uses = defaultdict(list)
    for layer, g in gradients:
        for role, parameter in layer.parameters.items():
            uses[parameter].append((layer, role, g))
    return uses


def squared_gradients(gradients: Iterable[tuple[Layer, Tensor]]) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """Each parameter's squared per-example gradients, summed over samples, from `Recording.backward`."""
    for parameter, uses in uses_by_parameter(gradients).items():
        layer, role, g = uses[0]
        yield parameter, layer.squares(role, g) if len(uses) == 1 else summed_squares(uses)


def squared_norms(gradients: Iterable[tuple[Layer, Tensor]]) -> Iterator[tuple[nn.Parameter, Tensor]]:
    """The sums of `squared_gradients`, by a shorter way."""
    for parameter, uses in uses_by_parameter(gradients).items():
        layer, role, g = uses[0]
        yield parameter, layer.trace(role, g) if len(uses) == 1 else summed_squares(uses).sum()


class Diagonal(Structure):
    terms = staticmethod(squared_gradients)

    def add(self, recording: Recording, passes: Passes, masks: list[Tensor]) -> None:
        for gradients in _pooled(passes):
            for parameter, term in self.terms(gradients):
                self.add_to(f"diagonal/{recording.names[parameter]}", term)

    @staticmethod
    def layer_norms(sums: Mapping[str, Tensor]) -> dict[str, Norms]:
        layers = defaultdict(list)
        for name, diagonal in of_kind(sums, "diagonal").items():
            layers[layer_of(name)].append(diagonal_norms(diagonal))
        return {name: side_by_side(blocks) for name, blocks in layers.items()}


class Trace(Diagonal):
    reported = ("trace",)  # type: ignore[assignment]
    terms = staticmethod(squared_norms)


def _pooled(passes: Passes) -> Passes:
    """Where a weight is used once a sample, only the sum of g^2 over the passes matters: make them one."""
    squares: dict[Layer, Tensor] = {}
    for gradients in passes:
        tied = {use[0] for uses in uses_by_parameter(gradients).values() if len(uses) > 1 for use in uses}
        for layer, g in gradients:
            if layer in squares:
                squares[layer].addcmul_(g, g)
            elif g.shape[2] == 1 and layer not in tied:
                squares[layer] = g.square()
        yield [(layer, g) for layer, g in gradients if layer not in squares]
    yield [(layer, square.sqrt_()) for layer, square in squares.items()]
