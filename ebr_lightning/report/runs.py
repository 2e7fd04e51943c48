"""Gathers what a report shows of one run, from monitors, diagnoses and checkpoints."""

import os
import pickle
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ebr_lightning.monitors import Diagnosis, FisherMonitor, HealthMonitor, History

Source = Diagnosis | HealthMonitor | FisherMonitor | str | os.PathLike
Sources = Source | Sequence[Source]


class Run(NamedTuple):
    """One column of the report."""

    name: str
    diagnosis: Diagnosis | None = None
    health: History | None = None
    fisher: History | None = None
    colour: str = ""


def as_list(sources: Sources) -> list:
    return list(sources) if isinstance(sources, list | tuple) else [sources]


def gather(name: str, sources: Sources) -> list[Run]:
    """The run, and one more for each monitor that a checkpoint holds besides the first of its kind."""
    if not as_list(sources):
        raise ValueError(f"The run {name!r} is empty.")
    run, others = Run(name), []
    for source in as_list(sources):
        if not isinstance(source, str | os.PathLike):
            run = _including(run, source)
            continue
        kinds = set()
        for key, monitor in _monitors_in(source):
            if type(monitor) in kinds:
                others.append(_including(Run(f"{name} {key}".strip()), monitor))
            else:
                run = _including(run, monitor)
            kinds.add(type(monitor))
    return [run, *others]


def _including(run: Run, source: object) -> Run:
    if isinstance(source, Diagnosis):
        return run._replace(diagnosis=source)
    if not isinstance(source, HealthMonitor | FisherMonitor):
        raise TypeError(f"A run takes monitors, diagnoses and checkpoint paths, not {type(source).__name__}.")
    if not source.history.steps:
        raise ValueError(
            f"This {type(source).__name__} has measured nothing. If training ran in other processes, as with "
            "ddp_spawn, pass the path of a checkpoint."
        )
    if isinstance(source, HealthMonitor):
        return run._replace(diagnosis=source.diagnosis, health=source.history)
    return run._replace(fisher=source.history)


def _monitors_in(checkpoint: str | os.PathLike) -> list[tuple[object, HealthMonitor | FisherMonitor]]:
    """The monitors that have measured something, each with the key that it was stored under."""
    content = _read(checkpoint)
    # Lightning stores states under "callbacks". A plain loop saves one by itself, or under a key of its own.
    stored = [("", content), *_items(content), *_items(dict(_items(content)).get("callbacks"))]
    monitors = []
    for key, state in stored:
        for monitor_type in (HealthMonitor, FisherMonitor):
            if isinstance(state, dict) and state.get("group") == monitor_type.group:
                monitor = monitor_type()
                try:
                    monitor.load_state_dict(state)
                except (KeyError, TypeError, ValueError) as error:
                    raise ValueError(f"{checkpoint} holds a state that cannot be read: {error}") from error
                if monitor.history.steps:
                    monitors.append((key, monitor))
    if not monitors:
        raise ValueError(f"{checkpoint} holds no measurement of a HealthMonitor or a FisherMonitor.")
    return monitors


def _read(checkpoint: str | os.PathLike) -> object:
    try:
        # With mmap, the weights are never read.
        return torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{checkpoint} is damaged, or holds objects other than tensors and plain data. If you trust it, "
            "allow their classes with torch.serialization.safe_globals."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except (RuntimeError, OSError, EOFError) as error:
        raise ValueError(f"{checkpoint} is truncated, or is not a PyTorch checkpoint.") from error


def _items(content: object) -> list[tuple[object, object]]:
    return list(content.items()) if isinstance(content, dict) else []
