"""From what the user names or passes to a list of sources."""

from __future__ import annotations

import warnings
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from streampca import transfers
from streampca.core.devices import is_tensor
from streampca.core.options import UNWRITTEN
from streampca.errors import InputError
from streampca.location import Location
from streampca.sources.annotations import Roles
from streampca.sources.axes import Axes
from streampca.sources.base import Source, glance_at
from streampca.sources.choosing import NoSuchVariable, check_single
from streampca.sources.joint import SEPARATOR, Variables
from streampca.sources.paths import files_of, is_path
from streampca.sources.recognition import adapt, open_path
from streampca.sources.roles import with_roles


class Sources(tuple[Source, ...]):
    """The files of one glob or one Parquet folder."""


def open_source(
    path: Any,
    variable: str | Sequence[str] | None = None,
    unwritten: str = "error",
    *,
    index: str | Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open some data without reading its values, to give it to an estimator or a job.

    Parameters
    ----------
    path
        A path, URL or glob of Zarr (also zipped), NetCDF, HDF5, .h5ad, Parquet or .npy data, or an
        object that is already open, such as a Zarr group, an xarray Dataset or a loader of dicts.
    variable
        Which array to take from a container that holds several. A list makes joint features of
        several arrays, which may be in different files.
    unwritten
        What rows without any stored chunk mean: an "error", the "fill" value, or "skip".
    index
        The columns of a table, or of AnnData's obs, that label the rows. They are not features.
    storage_options
        For the object store's fsspec file system, such as {"anon": True} for a public bucket.

    Returns
    -------
    Source, Sources or Loader
        Something to pass as data. It holds no values.

    Examples
    --------
    >>> import numpy as np
    >>> np.save("x.npy", np.zeros((100, 5)))
    >>> open_source("x.npy").shape
    (100, 5)
    """
    if _is_loader(path):
        return Loader(
            path, partial(open_source, variable=variable, unwritten=unwritten, index=index)
        )
    sources = open_sources(path, variable, unwritten, storage_options=storage_options)
    sources = with_roles(sources, Roles.of(index))
    return sources[0] if len(sources) == 1 else Sources(sources)


def open_sources(
    data: Any,
    variable: str | Sequence[str] | None = None,
    unwritten: str = "error",
    usual: str | Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[Source]:
    """One source, or several: a list of them, a glob, or a folder of Parquet files.

    `usual` is the variable to take if none is given and a source has one of that name.
    """
    if unwritten not in UNWRITTEN:
        raise InputError(f"`unwritten={unwritten!r}` is not valid: give error, fill or skip.")
    items = [
        Location.of(item, storage_options) if is_path(item) else item
        for item in (data if _is_several(data) else [data])
    ]
    if not items:
        raise InputError("No data was given.")
    variable = _one_or_several(variable)
    sources: list[Source] = []
    if isinstance(variable or usual, tuple) and not isinstance(items[0], Variables | Sources):
        sources = _joint(items, variable or usual or (), are_needed=variable is not None)
    if not sources:
        names = [name if isinstance(name, str) else None for name in (variable, usual)]
        opened = _side_by_side(lambda item: _sources_of(item, *names), items)
        sources = [source for some in opened for source in some]
    sources = [_checked(source) for source in sources]
    rule = None if unwritten == "error" else unwritten  # An opened source may have its own.
    return [each.as_asked(rule, each.chosen or variable is not None) for each in sources]


def _sources_of(item: Any, variable: str | None, usual: str | None) -> list[Source]:
    files = item if isinstance(item, Sources) else [item]
    if isinstance(item, Location):
        with transfers.remembering():
            glance_at(item)
            files = files_of(item)
            if files == [item]:
                return [_open(item, variable, usual)]
    sources = _side_by_side(lambda file: _open(file, variable, usual), files)
    # A pattern or a folder may also catch the scores that an earlier job wrote beside the data.
    return [source for source in sources if source.model_id is None] or sources


def _one_or_several(variable: Any) -> str | tuple[str, ...] | None:
    if variable is None or isinstance(variable, str):
        return variable
    is_list = isinstance(variable, list | tuple) and all(isinstance(n, str) for n in variable)
    if not is_list or not variable or len(set(variable)) < len(variable):
        raise InputError(f"`variable={variable!r}` is not valid: give a name, or different names.")
    return variable[0] if len(variable) == 1 else tuple(variable)


def _joint(items: Sequence[Any], names: Sequence[str], are_needed: bool) -> list[Source]:
    """The first file that has each variable makes the first source, and so on.

    So the variables may share their files, or each have its own. Empty if none is found.
    """
    files = [
        each
        for item in items
        for each in (files_of(item) if isinstance(item, Location) else [item])
    ]

    def variables_in(file: Any) -> dict[str, Source]:
        found = {}
        for name in names:
            with suppress(NoSuchVariable):
                found[name] = _open(file, name, None)
        return found

    opened = _side_by_side(variables_in, files)
    if not (are_needed or any(opened)):
        return []
    for file, found in zip(files, opened, strict=True):
        if not found:
            _open(file, names[0], None)  # It fails, and says what the file has.
    by_name = {name: [found[name] for found in opened if name in found] for name in names}
    for name, sources in by_name.items():
        if not sources:
            _open(files[0], name, None)
    if len({len(sources) for sources in by_name.values()}) > 1:
        counts = ", ".join(f"{name!r} in {len(sources):,}" for name, sources in by_name.items())
        raise InputError(
            f"The variables are in different numbers of files ({counts}), so their samples cannot "
            "be paired. Give each the same periods, or join them with xarray.open_mfdataset."
        )
    together = zip(*by_name.values(), strict=True)
    return [Variables.of(dict(zip(names, members, strict=True))) for members in together]


def _side_by_side(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Remote items would otherwise each wait for the replies to the one before."""
    if len(items) == 1 or not any(isinstance(item, Location) and not item.local for item in items):
        return [work(item) for item in items]
    with warnings.catch_warnings():  # Openers change the filters, and threads may not undo it.
        return transfers.each(work, items)


def open_identity(
    identity: str, unwritten: str, storage_options: Mapping[str, Any] | None, features: Axes
) -> Source:
    """The source that a record of these features names: for each variable, its path and key."""
    members = [
        open_path(*_place_of(each, storage_options)).as_asked(unwritten, chosen=True)
        for each in identity.split(SEPARATOR)
    ]
    if not features.members:
        return members[0]
    return Variables.of(dict(zip(features.members, members, strict=True)))


def is_gone(identity: str, storage_options: Mapping[str, Any] | None) -> bool:
    return not _place_of(identity.partition(SEPARATOR)[0], storage_options)[0].exists()


def _place_of(identity: str, options: Mapping[str, Any] | None) -> tuple[Location, str | None]:
    place, variable = Location.of(identity, options), None
    while not place.exists() and place.parent != place:
        place, variable = place.parent, "/".join(filter(None, [place.base, variable]))
    if variable is None or place.is_folder():  # A Zarr array has a path of its own.
        return Location.of(identity, options), None
    return place, variable


def _is_several(data: Any) -> bool:
    if not isinstance(data, list | tuple):
        return False
    if not data or is_path(data[0]) or isinstance(data[0], Sources):
        return True
    if _is_group_of_arrays(data[0]):
        raise _pairs()
    if len(data) == 2 and all(map(is_tensor, data)) and data[0].shape[:1] == data[1].shape[:1]:
        raise InputError(
            "X is two tensors of the same length, which may be a batch's inputs and targets. Give "
            "only the inputs, or if both are data, join them with torch.cat."
        )
    return (
        isinstance(data[0], Source)
        or len(getattr(data[0], "shape", ())) >= 2
        or hasattr(data[0], "data_vars")
    )


def _open(item: Any, variable: str | None, usual: str | None) -> Source:
    if isinstance(item, Source):
        check_single(item.name, None if variable == item.variable else variable)
        return item.reopened()  # Each use has a snapshot of its own.
    opener = open_path if is_path(item) else adapt
    if variable is None and usual is not None:
        with suppress(NoSuchVariable):
            return opener(item, usual)
    return opener(item, variable)


def _checked(source: Source) -> Source:
    if source.dtype.kind not in "biuf":
        raise InputError(
            f"{source.name} holds {source.dtype} values. "
            + ("Complex data not supported: use" if source.dtype.kind == "c" else "Convert them to")
            + " real numbers."
        )
    if len(source.shape) < (1 if isinstance(source, Variables) else 2):
        raise InputError(
            f"{source.name} has shape {source.shape}, but PCA needs rows and features. "
            "Reshape your data: (-1, 1) for one feature, or (1, -1) for one row."
        )
    return source


def _is_batch(item: Any) -> bool:
    """Whether this is a pair or a dict of tensors, as a loader yields."""
    if isinstance(item, dict | UserDict):
        return any(map(is_tensor, item.values()))
    return isinstance(item, list | tuple) and any(is_tensor(x) and x.ndim >= 2 for x in item[:1])


def _is_loader(data: Any) -> bool:
    if isinstance(data, list) and data and all(map(_is_batch, data)):  # As from list(loader).
        return True
    container = ("shape", "__array__", "keys", "columns", "variables")
    return (
        isinstance(data, Iterable)
        and not isinstance(data, str | bytes | list | tuple)
        and not any(hasattr(type(data), name) for name in container)
    )


def as_chunks(data: Any) -> Iterator[Any] | None:
    """The chunks of an iterator or a loader, at least one; None for other data."""
    if not _is_loader(data):
        return None

    def chunks() -> Iterator[Any]:
        empty = True
        for chunk in data:
            empty = False
            yield _inputs_in(chunk)
        if empty:
            raise InputError("The iterator gave no chunks. If it was read before, make a new one.")

    return chunks()


def _inputs_in(chunk: Any) -> Any:
    """By PyTorch's convention, a batch of several tensors is the inputs and then the targets."""
    if isinstance(chunk, list | tuple) and chunk:
        first = chunk[0]
        if isinstance(first, Mapping) or is_tensor(first):
            return first
    if _is_group_of_arrays(chunk):
        raise _pairs()
    return chunk


@dataclass(frozen=True)
class Loader:
    """Chunks that are each opened in the same way. It can be read as often as its own loader."""

    chunks: Iterable[Any]
    opener: Callable[[Any], Any]

    def __iter__(self) -> Iterator[Any]:
        return (self.opener(_inputs_in(chunk)) for chunk in self.chunks)


def _is_group_of_arrays(chunk: Any) -> bool:
    """Whether this is such as (x, y), and not a list of rows."""
    if not isinstance(chunk, list | tuple) or isinstance(chunk, Sources) or len(chunk) < 2:
        return False
    axes = [len(getattr(item, "shape", ())) for item in chunk[:2]]
    return max(axes) >= 2 or (isinstance(chunk, tuple) and axes[0] == 1)


def _pairs() -> InputError:
    return InputError(
        "Each chunk is several arrays, such as inputs and targets, and those are not more rows. "
        "Give only the inputs, as in (x for x, y in loader)."
    )
