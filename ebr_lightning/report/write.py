"""`write_report`: saves the page."""

import os
from collections.abc import Mapping
from pathlib import Path

from ebr_lightning._core.checks import check_type
from ebr_lightning.report.runs import Sources, as_list, gather


def write_report(path: str | os.PathLike, runs: Sources | Mapping[str, Sources]) -> Path:
    """Writes one HTML page that needs no network to open, and returns its path. Needs plotly.

    Args:
        path: The file to write. Missing folders are made.
        runs: A run, or a dict of runs by name to show side by side. A run is a monitor, the result of
            `diagnose`, the path of a checkpoint that holds monitors' states, or a list of these. Where two
            items of a list hold the same thing, the later wins. If a checkpoint holds several monitors of
            one kind, each further one is shown as a run of its own.
    """
    check_type("path", path, str | os.PathLike, "the file to write")
    named = runs if isinstance(runs, Mapping) else {"": runs}
    gathered = [run for name, sources in named.items() for run in gather(str(name), sources)]
    if not gathered:
        raise ValueError("There is no run to report.")
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    given = [source for sources in named.values() for source in as_list(sources)]
    if path.exists() and any(path.samefile(each) for each in given if isinstance(each, str | os.PathLike)):
        raise ValueError(f"{path} is a checkpoint that the report reads. Write the page to another file.")
    try:
        from ebr_lightning.report.page import page
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("The report needs plotly: pip install plotly") from error
    path.write_text(page(gathered), encoding="utf-8")
    return path
