"""Whether `diagnose` names the fault of broken networks and none of healthy ones, and if its advice helps.

    python -m benchmarks.experiments.findings [--quick] [--data FOLDER] [--seed N] [--out FOLDER]

Each broken network is trained twice: as it is, and after running each finding's `code` once, as printed.
It is rescued if only the second run reaches the bar. Pretrained models come from the Hugging Face Hub.
`--quick` leaves those out, and follows no advice.
"""

import copy
import logging
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ebr_lightning
from benchmarks.experiments.findings_networks import BROKEN, HEALTHY, Loss, Network, classification
from benchmarks.harness.data import Batches
from benchmarks.harness.datasets import FASHION_MNIST, load_idx_folder
from benchmarks.harness.flags import base_parser
from benchmarks.harness.tables import publish
from benchmarks.harness.timing import environment

TRAIN_SAMPLES, TEST_SAMPLES = 6400, 1000
EPOCHS, BATCH_SIZE, RATE = 5, 64, 1e-3
# A healthy network of three or four layers reaches about 0.8.
ACCURACY_BAR = 0.7


class Learner(L.LightningModule):
    def __init__(self, model: nn.Module, rate: float, loss: Loss) -> None:
        super().__init__()
        self.model, self.rate, self.loss = model, rate, loss

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return self.loss(self.model, *batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.rate, fused=True)


def load(folder: Path) -> tuple[Tensor, Tensor]:
    """Standardised images of 14 x 14 pixels, flattened, and their labels."""
    images, labels = (each[: TRAIN_SAMPLES + TEST_SAMPLES] for each in load_idx_folder(folder)[:2])
    x = F.avg_pool2d(images, 2).flatten(1)
    return (x - x.mean()) / x.std(), labels


def train(model: nn.Module, x: Tensor, y: Tensor, callbacks=(), rate=RATE, loss=classification) -> None:
    trainer = L.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=list(callbacks), barebones=True)
    trainer.fit(Learner(model, rate, loss), Batches(x[:TRAIN_SAMPLES], y[:TRAIN_SAMPLES], BATCH_SIZE))


def accuracy_after(code: list[str], model: nn.Module, x: Tensor, y: Tensor, callbacks=()) -> float:
    """Runs the lines of `code` on a copy of the model, and then trains that."""
    names = {
        "model": copy.deepcopy(model),
        "x": x,
        "callbacks": [*callbacks],
        "nn": nn,
        **vars(ebr_lightning),
    }
    names["diagnosis"] = ebr_lightning.diagnose(model, [x[:512]], verbose=False)
    exec("\n".join(code), names)
    model, x = names["model"], names["x"]
    train(model, x, y, names["callbacks"])
    predictions = model.eval()(x[TRAIN_SAMPLES:]).argmax(1)
    return round((predictions == y[TRAIN_SAMPLES:]).float().mean().item(), 3)


def prepared(network: Network, images: Tensor, y: Tensor, seed: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(seed)
    model, x = network.build(), network.inputs(images)
    if network.trained_at:
        train(model, x, y, rate=network.trained_at, loss=network.loss)
    return model, x


def judge(network: Network, images: Tensor, y: Tensor, seed: int, follows_advice: bool) -> dict[str, object]:
    model, x = prepared(network, images, y, seed)
    findings = ebr_lightning.diagnose(model, x[:1024].split(128), verbose=False).findings
    found = " ".join(finding.fault for finding in findings)
    row = {
        "network": network.name,
        "held_out": network.held_out,
        "fault": network.fault or "",
        "found": found,
    }
    if network.fault and follows_advice:
        row["accuracy"] = accuracy_after([], model, x, y)
        row["with_advice"] = accuracy_after([each.code for each in findings if each.code], model, x, y)
    return row


def write_example(path: Path, images: Tensor, y: Tensor, seed: int) -> None:
    """The report of one broken network, trained as it is and after its advice."""
    model, x = prepared(next(each for each in BROKEN if each.fault == "vanishing"), images, y, seed)
    advice = [each.code for each in ebr_lightning.diagnose(model, [x[:512]], verbose=False).findings]
    runs = {name: ebr_lightning.HealthMonitor(10) for name in ("as it is", "after the advice")}
    for monitor, code in zip(runs.values(), ([], advice), strict=True):
        accuracy_after(code, model, x, y, [monitor])
    print(f"Saved {ebr_lightning.write_report(path, runs)}")


def summary(rows: list[dict]) -> str:
    def count(flags: list[bool]) -> str:
        return f"{sum(flags)} of {len(flags)}"

    right = [row["found"] == row["fault"] for row in rows if row["fault"]]
    alarms = [bool(row["found"]) for row in rows if not row["fault"]]
    rescued = [row["with_advice"] >= ACCURACY_BAR for row in rows if row.get("accuracy", 1) < ACCURACY_BAR]
    return f"the right fault alone {count(right)}; false alarms {count(alarms)}; rescued {count(rescued)}"


def main() -> None:
    parser = base_parser(__doc__)
    parser.add_argument("--data", type=Path, default=FASHION_MNIST, help="the data set's folder")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    images, y = load(arguments.data)
    networks = [each for each in BROKEN + HEALTHY if not (arguments.quick and each.pretrained)]
    rows = [judge(network, images, y, arguments.seed, not arguments.quick) for network in networks]
    publish(rows, environment(torch.device("cpu")), arguments.out / "findings.csv")
    write_example(arguments.out / "findings.html", images, y, arguments.seed)
    for title, held_out in (("Used for tuning", False), ("Held out", True)):
        print(f"{title}: {summary([row for row in rows if row['held_out'] == held_out])}")


if __name__ == "__main__":
    main()
