"""Paths and URLs: one spelling for each place, and no credentials in anything shown or stored."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streampca.errors import InputError, is_outage

PathLike = str | os.PathLike[str]

_EXTRAS = {"s3": "streampca's 's3' extra", "s3a": "streampca's 's3' extra"}
# The keys under which stores say which version of a file they hold, the most telling first.
_TAGS = ("ETag", "etag", "generation", "mtime", "LastModified", "created")
_HTTP_TAGS = ("Content-MD5", "Digest", "Last-Modified")
_HTTP_ABSENT = (404, 410)
# Bytes fetched beyond a read of a remote file. s3fs would take 50 MB, outside any budget.
_READ_AHEAD = 2**20


def redact(text: str) -> str:
    """Text without the user names, passwords and signed queries of any URLs in it."""
    # Azure puts the container before the @, and never a password.
    text = re.sub(r"(?<!abfs)(?<!abfss)://(?:[^/\s]*|[^/\s@:]*:(?!\d+/)\S*)@", "://", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


class Version(NamedTuple):
    """What a store says of a file without reading it."""

    size: int | None
    tag: int  # Differs once the file is written again: its time, or better its ETag. 0: unknown.
    mark: str  # Size, tag and time as text. Models store digests of it, so its form is fixed.
    ctime: int = 0  # Unlike the time of writing, this cannot be carried over from another file.

    @classmethod
    def of_status(cls, status: os.stat_result) -> Version:
        size, time = status.st_size, status.st_mtime_ns
        return cls(size, time, f"{size}:{time}", status.st_ctime_ns)

    @classmethod
    def of_info(cls, info: dict[str, Any]) -> Version:
        """From what fsspec reports, whose keys differ from store to store."""
        mark = ":".join(str(info.get(key, "")) for key in ("size", *_TAGS))
        over_http = [str(info[key]) for key in _HTTP_TAGS if info.get(key)]
        tags = [str(info[key]) for key in _TAGS if info.get(key)] + over_http
        tag = 1 + zlib.crc32(tags[0].encode()) if tags else 0
        return cls(info.get("size"), tag, ":".join([mark, *over_http]))


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder on a local disk or in an object store."""

    url: str  # Absolute and free of links if local.
    name: str = field(compare=False)  # As the user wrote it, for messages.

    @classmethod
    def of(cls, where: PathLike) -> Location:
        text = os.fspath(where)
        if "://" in (path := re.sub("^(file|local)://", "", text)):
            if (
                re.match("(s3a?|gc?s)://", text)
                and redact(text.partition("?")[0]) != text.partition("?")[0]
            ):
                raise InputError(
                    f"{redact(text)} was given with credentials. Set them in the environment."
                )
            return cls(text.rstrip("/"), redact(text))
        if not path:
            raise InputError("A path is empty. Check the variable that should hold it.")
        return cls(os.path.realpath(os.path.expanduser(path)), text)

    def __repr__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> Location:
        path, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        return Location(f"{path}/{child}{mark}{query}", f"{self.name.rstrip('/')}/{child}")

    @property
    def local(self) -> bool:
        return "://" not in self.url

    @property
    def is_web(self) -> bool:
        """A web server cannot be written to, or asked what it holds."""
        return self.url.startswith(("http://", "https://"))

    @property
    def identity(self) -> str:
        """The same for every spelling of this place, and safe to store."""
        return self.url if self.local else redact(self.fs.unstrip_protocol(self.path))

    @property
    def parent(self) -> Location:
        url = self.url if self.is_bucket else os.path.dirname(self.url)
        return Location(url, redact(url))

    @property
    def is_bucket(self) -> bool:
        return not self.local and "/" not in self.url.rpartition("://")[2]

    @property
    def base(self) -> str:
        return os.path.basename(redact(self.url))

    @property
    def fs(self) -> Any:
        return self._resolve()[0]

    @property
    def path(self) -> str:
        return self.url if self.local else self._resolve()[1]

    def _resolve(self) -> tuple[Any, str]:
        import fsspec

        try:
            fs, path = fsspec.core.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            need = _EXTRAS.get(self.url.partition(":")[0])
            way_out = f"Install {need}." if need else redact(str(error))
            raise InputError(f"{self} cannot be reached. {way_out}") from None
        # Another job may have written since this process last listed.
        fs.invalidate_cache()
        return fs, path

    def _status(self) -> tuple[bool, Version] | None:
        """Whether this is a folder, and its version; None if there is nothing.

        `exists` of os.path and of fsspec would take an outage for an absence.
        """
        try:
            if self.local:
                status = os.stat(self.url)
                return stat.S_ISDIR(status.st_mode), Version.of_status(status)
            info = self.fs.info(self.path)
            return info["type"] == "directory", Version.of_info(info)
        except (FileNotFoundError, NotADirectoryError) as error:
            cause = error.__cause__  # fsspec calls every failure of a web server "not found".
            if self.is_web and is_outage(cause) and getattr(cause, "status", 0) not in _HTTP_ABSENT:
                raise ConnectionError(f"{self} cannot be reached: {redact(str(cause))}") from None
            return None

    def exists(self) -> bool:
        return self._status() is not None

    def is_folder(self) -> bool:
        status = self._status()
        return status is not None and status[0]

    def version(self) -> Version | None:
        """None if the file is absent."""
        status = self._status()
        return None if status is None or status[0] else status[1]

    def open(self, mode: str = "rb") -> Any:
        if self.local:
            return open(self.url, mode)
        return self.fs.open(self.path, mode, block_size=_READ_AHEAD if mode == "rb" else None)

    def entries(self) -> list[str]:
        """The names in this folder, hidden ones aside."""
        paths = self.fs.ls(self.path, detail=False) if self.is_folder() else []
        names = {
            os.path.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self.path
        }
        return sorted(name for name in names if not name.startswith("."))

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it."""
        return f"{other.identity}/".startswith(f"{self.identity}/")

    def versions(self) -> Iterator[tuple[str, Version]]:
        """Each file below this folder, by its path from here."""
        if not self.local:
            root = self.path
            for path, info in self.fs.find(root, detail=True).items():
                yield path[len(root) + 1 :], Version.of_info(info)
            return
        # fsspec takes several times as long for each local file, and stores have millions.
        folders = [""]
        while folders:
            folder = folders.pop()
            with os.scandir(f"{self.url}/{folder}") as entries:
                for entry in entries:
                    if entry.is_dir():
                        folders.append(f"{folder}{entry.name}/")
                    elif entry.is_file() and not entry.name.endswith(".partial"):
                        yield folder + entry.name, Version.of_status(entry.stat())
                    elif entry.is_symlink() and not os.path.exists(entry.path):
                        raise InputError(
                            f"{self / (folder + entry.name)} is a link to nothing. Fetch or "
                            "restore the file that it stands for."
                        )
