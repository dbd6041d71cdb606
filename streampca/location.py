"""Paths and URLs: one spelling for each place, and no credentials in anything shown or stored."""

from __future__ import annotations

import os
import re
import stat
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

from streampca import s3, transfers
from streampca.errors import InputError, is_outage
from streampca.transfers import Request, Span

PathLike = str | os.PathLike[str]

_S3 = ("s3", "s3a")
_EXTRAS = dict.fromkeys(_S3, "streampca's 's3' extra")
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


#: Some of an object's bytes, and its version as far as the reply showed it. None if it is absent.
Reply = tuple[memoryview, Version] | None


@dataclass(frozen=True, repr=False)
class Location:
    """A file or folder on a local disk or in an object store."""

    url: str  # Absolute and free of links if local.
    name: str = field(compare=False)  # As the user wrote it, for messages.
    # For fsspec. They may hold secrets, so they are never shown, and never stored.
    options: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, where: PathLike | Location, options: Mapping[str, Any] | None = None) -> Location:
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if "://" in (path := re.sub("^(file|local)://", "", text)):
            if (
                re.match("(s3a?|gc?s)://", text)
                and redact(text.partition("?")[0]) != text.partition("?")[0]
            ):
                raise InputError(
                    f"{redact(text)} was given with credentials. Set them in the environment, "
                    "or in `storage_options`."
                )
            return cls(text.rstrip("/"), redact(text), options or {})
        if not path:
            raise InputError("A path is empty. Check the variable that should hold it.")
        return cls(os.path.realpath(os.path.expanduser(path)), text)

    def __repr__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> Location:
        path, mark, query = self.url.partition("?") if self.is_web else (self.url, "", "")
        name = f"{self.name.rstrip('/')}/{child}"
        return Location(f"{path}/{child}{mark}{query}", name, self.options)

    @property
    def local(self) -> bool:
        return "://" not in self.url

    @property
    def protocol(self) -> str | None:
        return None if self.local else self.url.partition("://")[0]

    @property
    def is_s3(self) -> bool:
        return self.protocol in _S3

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
        return Location(url, redact(url), self.options)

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
            # This is called for each request, so it must not make a new client each time.
            options = {**self.options, "skip_instance_cache": False}
            fs, path = fsspec.core.url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            need = _EXTRAS.get(self.url.partition(":")[0])
            way_out = f"Install {need}." if need else redact(str(error))
            raise InputError(f"{self} cannot be reached. {way_out}") from None
        if self.is_s3:
            s3.check_options(fs)
        # Another job may have written since this process last listed.
        fs.invalidate_cache()
        return fs, path

    def _in_bucket(self) -> tuple[s3.Bucket | None, str]:
        """The fast client for this place, if there is one, and the key to ask it for."""
        if not self.is_s3:
            return None, ""
        fs, path = self._resolve()
        name, _, key = path.partition("/")
        return s3.bucket_of(fs, name), key

    def request(self, span: Span = None, size: int = 0) -> Request:
        """For a remote object's bytes. Its reply is a `Reply`."""
        return Request(self, span, partial(self._get, span), span[1] if span else size)

    def read(self, span: Span = None) -> Reply:
        return transfers.send(self.request(span))

    def content(self) -> bytes | None:
        """That of a small file, if there is such a file."""
        if not self.local:
            reply = self.read()
            return reply and bytes(reply[0])
        try:
            with open(self.url, "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def _get(self, span: Span) -> Reply:
        bucket, key = self._in_bucket()
        if bucket is not None:
            found = bucket.get(key, span)
            return found and (found[0], Version.of_info(found[1]))
        start, end = (None, None) if span is None else (span[0], sum(span) or None)
        try:
            data = memoryview(self.fs.cat_file(self.path, start=start, end=end))
        except (FileNotFoundError, IsADirectoryError):
            return None
        if span is None:
            return data, Version(len(data), 0, "")
        if len(data) > span[1]:  # A web server may ignore the range.
            data = data[start:end]
        version = self._version()  # Afterwards, so that a write before the read's end shows.
        return version and (data, version)

    def write(self, content: Any) -> None:
        """Store a remote object in one request, so all of it or nothing."""
        bucket, key = self._in_bucket()
        if bucket is None:
            self.fs.pipe_file(self.path, bytes(content))
        else:
            bucket.put(key, content)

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
        return self._version() if self.local else transfers.send(self.version_request)

    @property
    def version_request(self) -> Request:
        return Request((self, "version"), None, self._version)

    def _version(self) -> Version | None:
        bucket, key = self._in_bucket()
        if bucket is not None and key:
            info = bucket.info(key)
            return None if info is None else Version.of_info(info)
        status = self._status()
        return None if status is None or status[0] else status[1]

    def open(self, mode: str = "rb") -> Any:
        if self.local:
            return open(self.url, mode)
        return self.fs.open(self.path, mode, block_size=_READ_AHEAD if mode == "rb" else None)

    def entries(self) -> list[str]:
        """The names in this folder, hidden ones aside."""
        names = self.all_names() if self.is_folder() else []
        return sorted(name for name in names if not name.startswith("."))

    def all_names(self) -> set[str]:
        bucket, key = self._in_bucket()
        if bucket is not None:
            return {os.path.basename(path) for path in bucket.children(key)}
        paths = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        return {os.path.basename(path) for path in paths - {self.path}}

    def contains(self, other: Location) -> bool:
        """Whether `other` is this place or lies inside it."""
        return f"{other.identity}/".startswith(f"{self.identity}/")

    def versions(self, splits: Sequence[str] = ()) -> Iterator[tuple[str, Version]]:
        """Each file below this folder, by its path from here.

        S3 lists a page at a time. The stretches between some sorted `splits` go side by side.
        """
        if self.local:
            return self._local_versions()
        bucket, key = self._in_bucket()
        if bucket is None:
            root, found = self.path, self.fs.find(self.path, detail=True).items()
            return ((path[len(root) + 1 :], Version.of_info(info)) for path, info in found)
        prefix = f"{key}/" if key else ""

        def stretch(ends: tuple[str | None, str | None]) -> list[tuple[str, Version]]:
            found = bucket.listing(prefix, *(end and prefix + end for end in ends))
            return [(path[len(prefix) :], Version.of_info(info)) for path, info in found]

        return chain.from_iterable(transfers.each(stretch, pairwise([None, *splits, None])))

    def _local_versions(self) -> Iterator[tuple[str, Version]]:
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
