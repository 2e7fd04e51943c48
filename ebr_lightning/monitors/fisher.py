"""`FisherMonitor`: the size of the Fisher information matrix, layer by layer."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal, Unpack

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ebr_lightning._core.batches import check_has_forward, copied, default_inputs, default_targets
from ebr_lightning._core.checks import check_type
from ebr_lightning._core.docs import lists_args_of
from ebr_lightning._core.isolation import awaits_first_call, unwrapped
from ebr_lightning.fisher.options import FisherKeywords, FisherType, StructureName, chosen_model
from ebr_lightning.metrics import FisherInformation
from ebr_lightning.monitors.base import Monitor
from ebr_lightning.monitors.history import TOTAL, Measurement


@lists_args_of(FisherInformation, Monitor)
class FisherMonitor(Monitor):
    """Logs the Fisher matrix's trace, Frobenius norm and top eigenvalue, from passes of its own.

    It logs totals as "fisher/trace" and layers as "fisher_trace/<layer>", and `history` holds the run so far.
    That is saved in checkpoints. It measures every 1000 steps by default.

    Args:
        model: The name of the submodule that maps inputs to logits. By default the LightningModule itself.
        inputs: Maps a batch to a tensor, a tuple of arguments or a dict of keyword arguments. The default
            takes the first item of a tuple or list, and any other batch whole.
        targets: Maps a batch to its labels, for fisher_type="empirical". The default takes the second item.
        per_layer: Also log each layer. On by default.

    Example:
        >>> monitor = FisherMonitor(every_n_steps=500, model="net", structure="trace")
        >>> trainer = Trainer(callbacks=[monitor], logger=False)
    """

    group = "fisher"
    default_interval = 1000

    def __init__(
        self,
        every_n_steps: int | None = None,
        *,
        on: Literal["train", "validation"] = "train",
        validation_batches: int | None = None,
        model: str | None = None,
        inputs: Callable[[Any], Any] = default_inputs,
        # If this were typed to return a Tensor, LightningCLI would leave the function's name a string.
        targets: Callable[[Any], Any] = default_targets,
        structure: StructureName = "kfac",
        fisher_type: FisherType = "mc",
        **options: Unpack[FisherKeywords],
    ) -> None:
        super().__init__(every_n_steps, on, validation_batches)
        check_type("model", model, str | None, "the name of a submodule")
        check_type("inputs", inputs, Callable, "a function of the batch")
        check_type("targets", targets, Callable, "a function of the batch")
        self.model, self.inputs, self.targets = model or "", inputs, targets
        options.setdefault("per_layer", True)
        self._metric = FisherInformation(structure, fisher_type, **options)
        self._deferred: Callable[[], None] | None = None

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.on}]{self.model}"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:  # type: ignore[override]
        self._metric.reset()
        self._deferred = None

    def start_batch(self, trainer: Trainer, pl_module: LightningModule, batch: Any) -> None:
        model = chosen_model(pl_module, self.model)
        check_has_forward(model, "name the network in FisherMonitor(model=...)")
        if self.on == "train":
            self._metric.reset()  # A batch that the module skipped was never measured, and left its sums.
        targets = self.targets(batch) if self._metric.options.fisher_type == "empirical" else None
        update = functools.partial(self._update, trainer, model, copied(self.inputs(batch)), targets)
        # Lazy layers draw their weights in the module's own step, so those are measured after it.
        self._deferred = update if any(map(awaits_first_call, model.modules())) else None
        if self._deferred is None:
            update()

    def end_batch(self, trainer: Trainer) -> None:
        update, self._deferred = self._deferred, None
        if update is not None:
            update()

    def total_suffix(self, trainer: Trainer) -> str:
        peers = [each for each in trainer.callbacks if isinstance(each, FisherMonitor) and each.on == self.on]  # type: ignore[attr-defined]
        return f"/{self.model}" if self.model and len(peers) > 1 else ""

    def measure(self, trainer: Trainer, pl_module: LightningModule) -> Measurement:
        with warnings.catch_warnings():  # A rank with no batch must still take part in the reduction.
            warnings.filterwarnings("ignore", message=".*called before the ``update``")
            norms = self._metric.to(pl_module.device).compute()
        self._metric.reset()
        measurement: dict[str, dict[str, float]] = {}
        model = unwrapped(chosen_model(pl_module, self.model))
        order = {name: i for i, (name, _) in enumerate(model.named_modules())}
        for key in sorted(norms, key=lambda key: order.get(key.partition("/")[2], len(order))):
            quantity, is_layer, layer = key.partition("/")
            # A layer has the same name with and without torch.compile.
            path = f"{self.model}.{layer}".replace("._orig_mod", "").strip(".")
            name = (path or "(model)") if is_layer else TOTAL
            measurement.setdefault(quantity, {})[name] = float(norms[key])
        return measurement

    def _update(self, trainer: Trainer, model: nn.Module, inputs: Any, targets: Tensor | None) -> None:
        # The metric runs a float16 model in float32, so its new tensors must not default to float16.
        is_fp16 = trainer.precision == "16-true"
        with contextlib.nullcontext() if is_fp16 else trainer.precision_plugin.forward_context():
            self._metric.update(model, inputs, targets)
