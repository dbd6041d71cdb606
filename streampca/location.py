"""Paths and URLs: one spelling for each place, and no credentials in anything shown or stored."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import Any

from streampca.errors import InputError

PathLike = str | os.PathLike[str]

_EXTRAS = {"s3": "streampca's 's3' extra", "s3a": "streampca's 's3' extra"}


def redact(text: str) -> str:
    """Text without the user names, passwords and signed queries of any URLs in it."""
    # Azure puts the container before the @, and never a password.
    text = re.sub(r"(?<!abfs)(?<!abfss)://(?:[^/\s]*|[^/\s@:]*:(?!\d+/)\S*)@", "://", text)
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]*=[^\s'\"]*", r"\1", text)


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
        return Location(f"{self.url}/{child}", f"{self.name.rstrip('/')}/{child}")

    @property
    def local(self) -> bool:
        return "://" not in self.url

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

    def exists(self) -> bool:
        return os.path.exists(self.url) if self.local else bool(self.fs.exists(self.path))

    def is_folder(self) -> bool:
        return os.path.isdir(self.url) if self.local else bool(self.fs.isdir(self.path))

    def open(self, mode: str = "rb") -> Any:
        return open(self.url, mode) if self.local else self.fs.open(self.path, mode)

    def remove(self) -> None:
        if self.exists():
            self.fs.rm(self.path, recursive=True)

    def entries(self) -> list[str]:
        """The names in this folder, hidden ones aside."""
        paths = self.fs.ls(self.path, detail=False) if self.is_folder() else []
        names = {
            os.path.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != self.path
        }
        return sorted(name for name in names if not name.startswith("."))

    def check_writable(self) -> None:
        if self.url.startswith("http"):
            raise InputError(f"{self} cannot be written. Choose a folder or an object store.")
        if self.url.startswith("s3") and not self.fs.exists(self.path.partition("/")[0]):
            raise InputError(
                f"The bucket of {self} does not exist, or these credentials lack access."
            )

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it."""
        return f"{other.identity}/".startswith(f"{self.identity}/")

    def listing(self) -> dict[str, str]:
        """Each file at or below this place, with a mark that changes when it is rewritten."""
        if not self.local:
            found = self.fs.find(root := self.path, detail=True)
            marks = ("size", "ETag", "etag", "generation", "mtime", "LastModified", "created")
            return {
                path[len(root) + 1 :]: ":".join(str(info.get(mark, "")) for mark in marks)
                for path, info in found.items()
            }
        if not os.path.isdir(self.url):
            return {"": _mark(os.stat(self.url))}
        # fsspec takes several times as long for each local file, and stores have millions.
        files, folders = {}, [""]
        while folders:
            with os.scandir(f"{self.url}/{(folder := folders.pop())}") as entries:
                for entry in entries:
                    if entry.is_dir():
                        folders.append(f"{folder}{entry.name}/")
                    elif entry.is_file() and not entry.name.endswith(".partial"):
                        files[folder + entry.name] = _mark(entry.stat())
        return files


def _mark(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"
