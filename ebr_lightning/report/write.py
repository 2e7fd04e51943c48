"""`write_report`: gathers each run's measurements, and saves the page."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ebr_lightning.monitors import Diagnosis, FisherMonitor, HealthMonitor, History

Source = Diagnosis | HealthMonitor | FisherMonitor | str | os.PathLike
Sources = Source | Sequence[Source]


@dataclass
class Run:
    name: str
    diagnosis: Diagnosis | None = None
    health: History | None = None
    fisher: History | None = None


def write_report(path: str | os.PathLike, runs: Sources | Mapping[str, Sources]) -> Path:
    """Writes one HTML page that needs no network to open. Needs the `report` extra.

    Args:
        path: The file to write. Missing folders are made.
        runs: A run, or a dict of runs by name to show side by side. A run is a monitor, the result of
            `diagnose`, the path of a checkpoint that holds monitors' states, or a list of these. Where two
            of them hold the same thing, the later wins.
    """
    named = runs if isinstance(runs, Mapping) else {"": runs}
    gathered = [_gather(str(name), sources) for name, sources in named.items()]
    if not gathered:
        raise ValueError("There is no run to report.")
    try:
        from ebr_lightning.report.page import page
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("The report needs plotly: pip install 'ebr-lightning[report]'.") from error
    text, path = page(gathered), Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def _gather(name: str, sources: Sources) -> Run:
    run = Run(name)
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        for each in _monitors_in(source) if isinstance(source, str | os.PathLike) else [source]:
            if isinstance(each, Diagnosis):
                run.diagnosis = each
            elif not isinstance(each, HealthMonitor | FisherMonitor):
                raise TypeError(
                    f"A run takes monitors, diagnoses and checkpoint paths, not {type(each).__name__}."
                )
            elif not each.history.steps:
                raise ValueError(
                    f"This {type(each).__name__} has measured nothing. If training ran in other processes, "
                    "as with ddp_spawn, pass the path of a checkpoint."
                )
            elif isinstance(each, HealthMonitor):
                run.diagnosis, run.health = each.diagnosis, each.history
            else:
                run.fisher = each.history
    if run == Run(name):
        raise ValueError(f"The run {name!r} is empty.")
    return run


def _monitors_in(checkpoint: str | os.PathLike) -> list[HealthMonitor | FisherMonitor]:
    # With mmap, the weights are never read.
    states = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True).get("callbacks", {})
    monitors: list[HealthMonitor | FisherMonitor] = []
    for state in states.values():
        for monitor_type in (HealthMonitor, FisherMonitor):
            if isinstance(state, dict) and state.get("group") == monitor_type.group:
                monitors.append(monitor_type())
                monitors[-1].load_state_dict(state)
    monitors = [monitor for monitor in monitors if monitor.history.steps]
    if not monitors:
        raise ValueError(f"{checkpoint} holds no measurement of a HealthMonitor or a FisherMonitor.")
    return monitors
