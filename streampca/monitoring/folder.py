"""A monitor's folder.

A run first writes files under new names, and `latest`. It then replaces the ledger, which is the
moment at which it has happened. Last it publishes what follows from the ledger, and if it is killed
before that, so does the next run.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.core.summary import Summary
from streampca.errors import InputError
from streampca.fitted.fit import Fit
from streampca.fitted.record import Stretch
from streampca.location import Location
from streampca.monitoring.ledger import Baseline, Batch, Ledger, Norm, Step
from streampca.report.statistics import Histogram
from streampca.sources.failures import reading
from streampca.storage import archive, files, model_file, places, schema
from streampca.storage.archive import Kind
from streampca.storage.lease import Lease
from streampca.storage.locks import HIDDEN, locked
from streampca.storage.outputs import FLAGGED, MODEL, PAGE
from streampca.version import __version__

FORMAT, VERSION = "streampca monitor", 1
LATEST, HISTORY, HISTORY_PAGE = "latest", "history.jsonl", "history.html"
#: Runs whose page and flagged rows are kept.
REPORTS_KEPT = 30
_STATE, _MODELS, _REPORTS, _LEDGER = "state", "models", "reports", "state/ledger.npz"
_OWN_NAMES = {
    _STATE: r"batch-\d+-\d+\.npz",
    _MODELS: r"run-\d+\.npz",
    _REPORTS: r"run-\d+\.(html|csv)",
}

_KINDS = archive.Kinds(
    [
        *schema.KINDS,
        Kind.of(
            "Ledger",
            Ledger,
            "run model model_ids norm batches steps sizes seals line failed reasons",
        ),
        Kind.of("Norm", Norm, "first_run options baseline presence liveliness judged means"),
        Kind.of("Baseline", Baseline, "model residual_deviations"),
        Kind.of("Step", Step, "run model norm is_outdated"),
        Kind.of("Histogram", Histogram, "bins counts"),
    ]
)
# There are thousands of batches, so each is a list of these values in the ledger's header.
_OF_A_BATCH = ("run", "failed", "is_learned", "summary", "is_closed")
_OF_A_STRETCH = tuple(schema.SCHEMA.of(Stretch).attributes.values())


@dataclass(frozen=True)
class Folder:
    place: Location
    lease: Lease
    source_options: Mapping[str, Any] | None  # To see whether old sources are gone.

    def ledger(self) -> Ledger | None:
        if (self.place / _LEDGER).version() is None:
            return None
        header, ledger = self._load(_LEDGER)
        batches = tuple(map(_batch_from, header["batches"]))
        return replace(ledger, batches=batches, seals=header["seals"])

    def model(self, run: int) -> Fit:
        return model_file.load(self.place / _MODELS / f"run-{run}.npz")

    def keep_model(self, fit: Fit, run: int) -> None:
        model_file.save(fit, self.place / _MODELS / f"run-{run}.npz")

    def summary(self, name: str) -> Summary:
        return self._load(f"{_STATE}/{name}")[1]

    def keep_summary(self, summary: Summary, run: int, number: int) -> str:
        name = f"batch-{run}-{number}.npz"
        self._save(f"{_STATE}/{name}", {}, summary)
        return name

    def keep_report(self, run: int) -> None:
        for name, suffix in ((PAGE, "html"), (FLAGGED, "csv")):
            self._copy(f"{LATEST}/{name}", f"{_REPORTS}/run-{run}.{suffix}")

    def commit(self, ledger: Ledger) -> None:
        self.lease.confirm()
        header = {"batches": list(map(_as_values, ledger.batches)), "seals": ledger.seals}
        self._save(_LEDGER, header, replace(ledger, batches=(), seals={}))

    def is_published(self, ledger: Ledger) -> bool:
        """It refuses a model of someone else's in the place of the monitor's."""
        if (self.place / MODEL).version() is None:
            return False
        found = model_file.id_of(self.place / MODEL)
        if found not in ledger.model_ids:
            raise InputError(
                f"{self.place / MODEL} is not the model that this monitor left there. Move it "
                "away to go on, or put it in a new folder to monitor with it."
            )
        page = (self.place / HISTORY_PAGE).content() or b""
        return (
            found == ledger.model_ids[-1] and f'name="run" content="{ledger.run}"'.encode() in page
        )

    def publish(self, ledger: Ledger) -> tuple[str, ...]:
        """The page comes last, and says which run it shows. Returns the paths."""
        from streampca.report.history import render

        self.lease.confirm()
        self._copy(f"{_MODELS}/run-{ledger.model}.npz", MODEL)
        lines = ((self.place / HISTORY).content() or b"").decode().splitlines()
        if ledger.line and ledger.line not in lines[-1:]:
            lines.append(ledger.line)
            self._write(HISTORY, "".join(f"{line}\n" for line in lines).encode())
        self._remove_unused(ledger)
        learned = {batch.run for batch in ledger.batches if batch.is_learned}
        with reading(str(self.place / HISTORY), decoding=True):
            runs = [json.loads(line) for line in lines if line.strip()]
        page = render(runs, ledger.run, learned, set(files.names_in(self.place / _REPORTS)))
        self._write(HISTORY_PAGE, page.encode())
        return tuple((self.place / name).name for name in (MODEL, HISTORY, HISTORY_PAGE))

    def _remove_unused(self, ledger: Ledger) -> None:
        reported = range(ledger.run - REPORTS_KEPT + 1, ledger.run + 1)
        in_use = {
            *(batch.summary for batch in ledger.batches),
            *(f"run-{run}.npz" for run in (ledger.model, *(step.model for step in ledger.steps))),
            *(f"run-{run}.{suffix}" for run in reported for suffix in ("html", "csv")),
        }
        for folder, pattern in _OWN_NAMES.items():
            unused = set(files.names_in(self.place / folder)) - in_use
            ours = [
                name for name in unused if re.fullmatch(pattern, name) or files.is_partial(name)
            ]
            files.remove(self.place / folder, ours)

    def _copy(self, source: str, target: str) -> None:
        with (self.place / source).open() as file, files.replacing(self.place / target) as copy:
            shutil.copyfileobj(file, copy)

    def _write(self, name: str, content: bytes) -> None:
        with files.replacing(self.place / name) as file:
            file.write(content)

    def _save(self, name: str, header: dict[str, Any], content: Any) -> None:
        header = {"format": FORMAT, "version": VERSION, "streampca": __version__} | header
        with files.replacing(self.place / name) as file:
            archive.write(file, header, content, _KINDS)

    def _load(self, name: str) -> tuple[dict[str, Any], Any]:
        place = self.place / name
        if place.version() is None:
            raise InputError(f"{place} is gone. Restore it, or monitor in a new folder.")
        with place.open() as file, reading(place.name, decoding=True):
            stored = np.load(file, allow_pickle=False)
            header = archive.read_header(stored)
            if header["version"] > VERSION:
                raise InputError(f"{place} is from streampca {header['streampca']}. Upgrade to it.")
            return header, archive.decode(header["content"], stored, _KINDS)


def _as_values(batch: Batch) -> list[Any]:
    stretches = [[getattr(each, name) for name in _OF_A_STRETCH] for each in batch.record]
    return [stretches, *(getattr(batch, name) for name in _OF_A_BATCH)]


def _batch_from(values: list[Any]) -> Batch:
    def fields(names: Sequence[str], own: list[Any]) -> dict[str, Any]:
        return {k: tuple(v) if type(v) is list else v for k, v in zip(names, own, strict=True)}

    stretches = tuple(Stretch(**fields(_OF_A_STRETCH, each)) for each in values[0])
    return Batch(stretches, **fields(_OF_A_BATCH, values[1:]))


@contextmanager
def claimed(
    place: Location, sources: Sequence[Location], source_options: Mapping[str, Any] | None
) -> Iterator[Folder]:
    """Lock the folder, by its model, if it is free or a monitor's."""
    names = (MODEL, HISTORY, HISTORY_PAGE)
    near = [source for source in sources if place.contains(source) or source.contains(place)]
    places.check_usable(place, (*names, LATEST, *_OWN_NAMES), near, whole=True)
    places.check_folder(place, (MODEL, _LEDGER, f"{LATEST}/{HIDDEN}"), near)
    with locked(place, [MODEL]) as lease:
        for name in names:
            places.check_ours(place / name)
        yield Folder(place, lease, source_options)
