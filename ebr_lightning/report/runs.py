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
    name: str
    diagnosis: Diagnosis | None = None
    health: History | None = None
    fisher: History | None = None
    checkpoints: tuple[str | os.PathLike, ...] = ()


def gather(name: str, sources: Sources) -> Run:
    listed = sources if isinstance(sources, list | tuple) else [sources]
    run = Run(name, checkpoints=tuple(each for each in listed if isinstance(each, str | os.PathLike)))
    if not listed:
        raise ValueError(f"The run {name!r} is empty.")
    for source in listed:
        for each in _monitors_in(source) if isinstance(source, str | os.PathLike) else [source]:
            if isinstance(each, Diagnosis):
                run = run._replace(diagnosis=each)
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
                run = run._replace(diagnosis=each.diagnosis, health=each.history)
            else:
                run = run._replace(fisher=each.history)
    return run


def _monitors_in(checkpoint: str | os.PathLike) -> list[HealthMonitor | FisherMonitor]:
    try:
        # With mmap, the weights are never read.
        content = torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{checkpoint} is damaged, or holds objects other than tensors and plain data. If you trust it, "
            "allow their classes with torch.serialization.safe_globals."
        ) from error
    except (FileNotFoundError, IsADirectoryError, PermissionError):
        raise
    except (RuntimeError, OSError, EOFError) as error:
        raise ValueError(f"{checkpoint} is truncated, or is not a PyTorch checkpoint.") from error
    callbacks = content.get("callbacks") if isinstance(content, dict) else None
    monitors: list[HealthMonitor | FisherMonitor] = []
    # A plain loop saves a monitor's state by itself, or under a key of its own choice.
    for state in [content, *_values(content), *_values(callbacks)]:
        for monitor_type in (HealthMonitor, FisherMonitor):
            if isinstance(state, dict) and state.get("group") == monitor_type.group:
                monitors.append(monitor_type())
                try:
                    monitors[-1].load_state_dict(state)
                except (KeyError, TypeError, ValueError) as error:
                    raise ValueError(f"{checkpoint} holds a state that cannot be read: {error}") from error
    monitors = [monitor for monitor in monitors if monitor.history.steps]
    if not monitors:
        raise ValueError(f"{checkpoint} holds no measurement of a HealthMonitor or a FisherMonitor.")
    return monitors


def _values(content: object) -> list:
    return list(content.values()) if isinstance(content, dict) else []
