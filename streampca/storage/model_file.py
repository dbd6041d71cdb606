"""The file that holds a fit."""

from __future__ import annotations

import zipfile
from dataclasses import replace

import numpy as np

from streampca.errors import InputError, is_outage
from streampca.fitted.fit import Fit
from streampca.location import Location
from streampca.sources.failures import reading
from streampca.storage import archive, schema
from streampca.storage.files import replacing
from streampca.version import __version__

FORMAT = "streampca model"


def save(fit: Fit, location: Location) -> None:
    fit = fit.solved()
    spectrum, components = fit.spectrum, fit.model.components
    if spectrum is not None and spectrum.vectors.shape == components.shape:
        # They differ in their signs at most, so one array in the file serves for both.
        fit = replace(fit, spectrum=replace(spectrum, vectors=components))
    header = {
        "format": FORMAT,
        "version": schema.VERSION,
        "streampca": __version__,
        "id": fit.model.id,
    }
    with replacing(location) as file:
        archive.write(file, header, fit, schema.SCHEMA)


def is_model(location: Location) -> bool:
    """Whether a file begins as streampca's models do, even if it is damaged further on."""
    if location.is_folder():
        return False
    with location.open() as file:
        head = file.read(1024)
    return head.startswith(b"PK") and FORMAT.encode("utf-32-le") in head


def check_replaceable(location: Location) -> None:
    """An empty file, as tempfile makes, holds nothing to lose."""
    version = location.version()
    if location.is_folder() or (version is not None and version.size and not is_model(location)):
        raise InputError(
            f"{location} exists and is not a streampca model. Move it away, or choose another path."
        )


def check_is_model(location: Location) -> None:
    if not location.exists():
        raise InputError(f"There is no model at {location}. Check the path, or fit one first.")
    if not is_model(location):
        raise InputError(
            f"{location} is not a streampca model, or is damaged. Give the file that a fit wrote."
        )


def load(location: Location, *, to_apply: bool = False) -> Fit:
    """A fit that is only `to_apply` lacks its summary's form, which can be most of the file."""
    check_is_model(location)
    with location.open() as file:
        try:
            stored = np.load(file, allow_pickle=False)
            header = archive.read_header(stored)
            version = header["version"]
            if version <= schema.VERSION:
                fit = schema.decode(header, stored, to_apply)
                if fit.model.id != header["id"]:
                    raise ValueError("its arrays do not match its id")
                return fit
        except Exception as error:
            if is_outage(error):
                raise
            raise InputError(
                f"The model {location} is damaged ({error}). "
                "Restore it from a copy, or delete it and fit again."
            ) from error
    raise InputError(
        f"{location} has model format {version}, from streampca {header.get('streampca')}. "
        f"This release reads formats up to {schema.VERSION}: upgrade streampca."
    )


def id_of(location: Location) -> str:
    check_is_model(location)
    with location.open() as file, reading(f"The model {location}", decoding=True):
        return archive.read_header(np.load(file, allow_pickle=False))["id"]


def form_bytes(location: Location) -> int:
    """What the form of a model's summary takes in memory, without loading it."""
    check_is_model(location)
    with location.open() as file, reading(f"The model {location}", decoding=True):
        entries = zipfile.ZipFile(file).infolist()
    return sum(each.file_size for each in entries if each.filename.startswith("summary.form."))
