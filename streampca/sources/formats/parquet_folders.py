"""The folders in which some Parquet files make one table."""

from __future__ import annotations

import glob
import itertools

from streampca import transfers
from streampca.errors import InputError, require
from streampca.location import Location

MAGIC = b"PAR1"
# The folders in which table formats record which of their files are still part of the table.
_LOGS = {
    "_delta_log": "a Delta table",
    ".hoodie": "a Hudi table",
    "_spark_metadata": "the output of a Spark stream",
}


def table_files(folder: Location) -> list[str]:
    """The paths of the Parquet files that pyarrow, and so pandas, takes a folder's table to be."""
    check_no_log(folder)
    pyarrow, dataset = require("pyarrow", "parquet"), require("pyarrow.dataset", "parquet")
    store = None if folder.local else folder.fs
    # With a schema given, no file is opened yet.
    paths = dataset.dataset(folder.path, pyarrow.schema([]), "parquet", filesystem=store).files
    names = [path[len(folder.path) :].strip("/") for path in paths]
    if folder.local:  # pyarrow passes over a link to nothing, which is a part that is missing.
        linked = glob.glob("**/[!_]*.parquet", root_dir=folder.url, recursive=True)
        names += [name for name in linked if not (folder / name).exists()]
    are_parts = transfers.each(lambda name: _is_part(folder / name), names, not folder.local)
    return list(itertools.compress(names, are_parts))


def _is_part(file: Location) -> bool:
    """A README or a checksum may lie beside the table, and Hive's files have no suffix."""
    if file.base.endswith((".parquet", ".parq", ".pq")):
        return True  # If it is damaged, opening it will say so.
    with file.open() as content:
        head = content.read(len(MAGIC))
    return head == MAGIC or (not head and file.base[0].isdigit())


def check_no_log(folder: Location) -> None:
    """Refuse a table whose files alone do not say which rows it has."""
    while "=" in folder.base:  # One partition of a table.
        folder = folder.parent
    found = transfers.each(lambda name: (folder / name).is_folder(), _LOGS, not folder.local)
    kinds = list(itertools.compress(_LOGS.values(), found))
    for top in (folder, folder.parent) if folder.base == "data" else (folder,):
        if any(name.endswith(".metadata.json") for name in (top / "metadata").entries()):
            kinds.append("an Iceberg table")
    if kinds:
        raise InputError(
            f"{folder} is {kinds[0]}, whose files may hold rows that were deleted or replaced. "
            "Read it with its own library and write it as plain Parquet, or list its live files."
        )
