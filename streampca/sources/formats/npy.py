""".npy files."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from streampca.core.blocks import Block
from streampca.errors import InputError
from streampca.location import Location
from streampca.sources.base import Box, Source, file_bytes
from streampca.sources.choosing import check_single
from streampca.sources.remote_files import Extents
from streampca.sources.snapshot import Files


@dataclass(kw_only=True, eq=False, repr=False)
class NpySource(Source):
    files: Files
    offset: int
    fortran: bool

    def values(self, box: Box) -> Block:
        shape, box = (self.shape[::-1], box[::-1]) if self.fortran else (self.shape, box)
        slab = math.prod(shape[1:]) * self.dtype.itemsize
        start, count = self.offset + box[0].start * slab, box[0].stop - box[0].start
        values = np.empty([span.stop - span.start for span in box], self.dtype)
        whole = values.shape[1:] == shape[1:]
        step = count if whole else max(2**23 // slab, 1)
        with self.files.open() as file:
            for first in range(0, count, step):
                part = (min(step, count - first), *shape[1:])
                data = file_bytes(file, start + first * slab, part[0] * slab)
                stored = np.frombuffer(data, self.dtype).reshape(part)
                if whole:
                    values = stored
                else:
                    values[first : first + step] = stored[(slice(None), *box[1:])]
        return values.T if self.fortran else values


def open_npy(location: Location, variable: str | None, files: Files) -> NpySource:
    formats = np.lib.format
    check_single(location.name, variable)
    with files.open() as file:
        early = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if early else formats.read_array_header_2_0
        (shape, fortran, dtype), offset = header(file), file.tell()
        end = offset + math.prod(shape) * dtype.itemsize
        beyond = 0 if dtype.hasobject else file.seek(0, 2) - end
        if beyond < 0:
            raise EOFError(f"the file is too short for its shape {shape}")
        if beyond and file_bytes(file, end, len(formats.MAGIC_PREFIX)) == formats.MAGIC_PREFIX:
            raise InputError(
                f"{location} holds several arrays, saved one after another. Save each to a file "
                "of its own, and give them all."
            )
    slowest = len(shape) - 1 if fortran else 0
    has_extents = bool(shape) and not location.local
    return NpySource(
        name=location.name,
        shape=shape,
        dtype=dtype,
        chunk_bytes=2**23,
        fastest_axis=0 if fortran else -1,
        location=location,
        files=files,
        extents=Extents.of_slabs(shape, slowest, offset, end - offset) if has_extents else None,
        offset=offset,
        fortran=fortran,
    )
