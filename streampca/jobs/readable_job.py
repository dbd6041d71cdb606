"""The data as a monitor reads it, for the jobs that follow one."""

from __future__ import annotations

import logging
from typing import Any, Unpack

from streampca.errors import InputError
from streampca.jobs import inputs
from streampca.jobs.monitor_job import request_for
from streampca.jobs.settings import ReadingKeywords, split, with_keywords
from streampca.location import PathLike
from streampca.monitoring import intake
from streampca.monitoring.folder import Folder
from streampca.sources.opening import Sources
from streampca.storage.lease import Lease

log = logging.getLogger("streampca")


@with_keywords
def readable(source: Any, out: PathLike, **keywords: Unpack[ReadingKeywords]) -> Sources:
    """Open data as `monitor` does, so that one bad night does not stop another job.

    Files that it cannot read are left out, with a warning. Absent columns, deleted chunks and
    absurd values are read as gaps.

    Parameters
    ----------
    source : path, glob or a list of those
        The data.
    out : path
        The monitor's folder.
    {keywords}

    Returns
    -------
    Sources
        To give to a job as its data.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> np.save("day1.npy", np.random.default_rng(0).normal(size=(100, 5)))
    >>> open("day2.npy", "w").close()
    >>> _ = jobs.monitor("day*.npy", "watch", n_components=2)
    >>> jobs.project(readable("day*.npy", "watch"), "watch/model.npz", "s.zarr").rows
    100
    """
    given, settings = split("readable", keywords)
    folder = Folder(inputs.place(out, source, settings), Lease(), settings.storage_options)
    ledger = folder.ledger()
    if ledger is None:
        raise InputError(f"{folder.place} is not a monitor's folder. Run `monitor` first.")
    request, fit = request_for(source, given, settings), folder.model(ledger.model)
    with inputs.machine_for(settings) as machine:
        sources, errors = intake.opened(request.items, request, ledger, fit, machine)
    for error in errors.values():
        log.warning("Left out: %s", error)
    return Sources(sources)
