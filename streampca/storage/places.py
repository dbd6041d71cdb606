"""Whether an output may go to a place: nothing of the user's is there, and a rename will work."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Sequence

from streampca import transfers
from streampca.core.options import listed
from streampca.errors import InputError, is_outage, require
from streampca.location import Location
from streampca.sources.base import is_zarr
from streampca.sources.notes import NOTES
from streampca.storage import files, model_file, score_table
from streampca.storage.inventory import Inventory
from streampca.storage.locks import HIDDEN

#: The first columns of flagged.csv.
FLAGGED_HEAD = ("source", "row", "squared_error", "t2")
# What each of our text files has within this many bytes of its start.
_HEAD_BYTES = 400
_MARKS = dict.fromkeys(
    ("report.html", "report.json", "history.html", "history.jsonl"), '"streampca'
)
_MARKS["flagged.csv"] = ",".join(FLAGGED_HEAD)
_STRANGERS_SHOWN = 3


class InTheWay(InputError):
    """Something of the user's is where an output goes. The work is good once that has moved."""


def check_usable(
    folder: Location, names: Sequence[str], sources: Sequence[Location], whole: bool
) -> None:
    """Refuse a place where no job could put these outputs."""
    if folder.is_web:
        raise InputError(f"{folder} cannot be written. Choose a folder or an object store.")
    for name in names:
        target = folder / name
        if not folder.local and glob.has_magic(target.name):  # fsspec would expand them.
            raise InputError(f"The output {target} has *, ? or [ in it. Choose another.")
        for source in sources:
            if source.contains(target) or target.contains(source):
                raise InputError(
                    f"The output {folder if whole else target} overlaps the input {source}. "
                    "Choose another."
                )
    if not folder.local:
        return
    if files.kind(folder) == "file":
        raise InputError(
            f"{folder} is a file, but the output needs a folder there. Choose another."
        )
    for name in (*names, HIDDEN):
        _check_renamable(folder / name)


def _check_renamable(target: Location) -> None:
    kind = files.kind(target)
    if kind not in ("file", "folder"):
        return
    import psutil

    # `ismount` alone misses a bind mount from the same file system.
    mounts = [partition.mountpoint for partition in psutil.disk_partitions(all=True)]
    if os.path.ismount(target.url) or target.url in mounts:
        way_out = "Mount the folder around it instead"
        if kind == "folder" and target.base != HIDDEN:
            way_out += f", or give a path inside it, such as {target / 'output'}"
        raise InputError(
            f"{target} is a mount point, and outputs are put in place by renaming, which cannot "
            f"move or cross one. {way_out}."
        )


def check_folder(folder: Location, known: Sequence[str], sources: Sequence[Location]) -> None:
    """Refuse a folder that is in use for something else: it holds files, and none is `known`."""
    if is_zarr(folder):
        raise InputError(f"{folder} is a Zarr store. Choose a new or empty folder for the output.")
    if any(transfers.each(files.kind, (folder / name for name in known), not folder.local)):
        return
    others = [
        name
        for name in files.names_in(folder)
        if not (name.startswith(".") or name.endswith(".log") or name == "lost+found")
        and not any((folder / name).contains(source) for source in sources)
    ]
    if others:
        raise InputError(
            f"{folder} holds {listed(others, _STRANGERS_SHOWN)}, which streampca did not write "
            "there. Choose a new or empty folder for the output."
        )


def check_ours(target: Location) -> None:
    """Raise InTheWay unless replacing `target` would lose nothing but streampca's own work."""
    kind = files.kind(target)
    if kind == "link":
        raise InTheWay(f"{target} is a link, which a new output would replace. Remove it first.")
    if kind == "folder":
        _check_group(target)
    elif kind == "file" and not _is_our_file(target):
        raise _not_an_output(target)


def _check_group(target: Location) -> None:
    if target.local and not os.access(target.url, os.R_OK | os.W_OK | os.X_OK):
        raise InTheWay(f"{target} is protected. Make it writable, or choose another place.")
    inventory = Inventory.at(target)
    added = inventory.strangers()
    if added and not inventory.notes:
        raise _not_an_output(target)
    if added:
        shown = ", ".join(added[:_STRANGERS_SHOWN])
        if len(added) > _STRANGERS_SHOWN:
            shown += f" and {len(added) - _STRANGERS_SHOWN:,} more"
        raise InTheWay(
            f"{target} holds {shown}, which streampca did not write and a new output would lose. "
            "Move that elsewhere, or choose another place."
        )


def _is_our_file(target: Location) -> bool:
    if target.base.endswith(score_table.SUFFIXES):
        return bool(score_table.seal_at(target)) or model_file.is_model(target)
    if target.base.endswith(".nc"):
        return model_file.is_model(target) or _is_our_netcdf(target)
    for ending, mark in _MARKS.items():
        if target.base.endswith(ending):
            with target.open() as file:
                return mark.encode() in file.read(_HEAD_BYTES)
    return model_file.is_model(target)


def _is_our_netcdf(target: Location) -> bool:
    """One that someone has added a variable to is theirs."""
    try:
        with target.open() as file, require("h5netcdf", "xarray").File(file, "r") as content:
            notes = json.loads(content.attrs.get(NOTES, "{}"))
            return notes.get("members") == sorted(content.variables) and not content.groups
    except (OSError, ValueError) as error:
        if is_outage(error):
            raise
        return False


def _not_an_output(target: Location) -> InTheWay:
    return InTheWay(
        f"{target} exists and is not a streampca output of this kind, or is damaged. "
        "Move it away, or choose another place."
    )
