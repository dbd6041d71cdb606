"""The bulk of the traffic with S3, through obstore.

s3fs spends milliseconds of Python on each request, which caps a job at a few hundred a second
however many are in flight. obstore does that work in Rust, without the GIL. The endpoint and the
credentials still come from s3fs and botocore, so that both clients reach the same place.
"""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from streampca.errors import InputError, require
from streampca.transfers import Span

#: An object's size, ETag and time, under the keys that s3fs has for them.
Info = dict[str, Any]

# The options of s3fs that say no more than where to go, and as whom.
_UNDERSTOOD = {"anon", "endpoint_url", "key", "secret", "token", "profile", "client_kwargs"}
_UNDERSTOOD_BY_CLIENT = {"endpoint_url", "region_name"}
_OF_A_SESSION = {"profile", "session_vars", "event_hooks", "include_builtin_handlers"}
_AMAZON = re.compile(r"https://s3(\.[a-z0-9-]+)?\.amazonaws\.com")
# botocore renews credentials a quarter of an hour before they lapse.
_CREDENTIALS_LAST = timedelta(minutes=10)
# Requests that share a slow line may each take long. Only one that stalls has failed.
_TIMEOUTS = {"timeout": "1d", "read_timeout": "60s", "connect_timeout": "20s"}
_RETRIES = 5  # As s3fs.
_KEYS_PER_PAGE = 1000

_process: int | None = None  # The one that has started obstore.
_lock = threading.Lock()
# Each entry holds on to its file system, so that no other can get the same id.
_buckets: dict[tuple[int, str], tuple[Any, Bucket | None]] = {}


def check_options(fs: Any) -> None:
    """s3fs leaves options that it does not know to botocore, which fails at the first request."""
    unknown = fs.kwargs.keys() - _OF_A_SESSION
    if unknown:
        raise InputError(
            f"`storage_options` has {min(unknown)!r}, which s3fs does not take. Its usual options "
            "are anon, endpoint_url, profile, key and secret."
        )


def bucket_of(fs: Any, name: str) -> Bucket | None:
    """None if `fs` has settings that obstore would not follow, such as encryption."""
    global _process
    _process = _process or os.getpid()
    # obstore's threads do not survive a fork, and a directory bucket lists its keys out of order.
    if _process != os.getpid() or name.endswith("--x-s3"):
        return None
    with _lock:
        if (id(fs), name) not in _buckets:
            _buckets[id(fs), name] = fs, _connected(fs, name)
        return _buckets[id(fs), name][1]


def _connected(fs: Any, name: str) -> Bucket | None:
    import botocore.session

    if fs.storage_options.keys() - _UNDERSTOOD or fs.client_kwargs.keys() - _UNDERSTOOD_BY_CLIENT:
        return None
    session, client = botocore.session.Session(profile=fs.kwargs.get("profile")), fs.s3.meta
    if (client.config.s3 or {}).keys() - {"us_east_1_regional_endpoint"}:
        return None
    client_options: dict[str, Any] = {"allow_http": True, **_TIMEOUTS}
    bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    if bundle and client.endpoint_url.startswith("https"):
        client_options["root_certificate"] = Path(bundle).read_bytes()
    settings = {"endpoint": client.endpoint_url, "region": client.region_name or "us-east-1"}
    if _AMAZON.fullmatch(client.endpoint_url):
        region = _region(fs, name)
        settings = {"endpoint": f"https://s3.{region}.amazonaws.com", "region": region}
    if fs.anon:
        settings["skip_signature"] = True
    else:
        if fs.key:
            session.set_credentials(fs.key, fs.secret, fs.token)
        credentials = session.get_credentials()
        if credentials is None:
            return None  # s3fs says so in its first request.
        settings["credential_provider"] = partial(_current, credentials)
    store = require("obstore.store", "s3").S3Store(
        name,
        client_options=client_options,
        retry_config={"max_retries": _RETRIES},
        **settings,
    )
    return Bucket(store)


def _region(fs: Any, bucket: str) -> str:
    """botocore follows a bucket to its region, and obstore does not. Even a refusal names it."""
    try:
        answer = fs.call_s3("head_bucket", Bucket=bucket)
    except (PermissionError, FileNotFoundError) as error:
        answer = getattr(error.__cause__, "response", {})
    headers = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return headers.get("x-amz-bucket-region", "us-east-1")


def _current(credentials: Any) -> dict[str, Any]:
    frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _CREDENTIALS_LAST,
    }


class Bucket:
    """An object that is absent gives None. Any other failure is an OSError, as with s3fs."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def info(self, key: str) -> Info | None:
        with suppress(FileNotFoundError), _translating(key):
            return _info(self._store.head(key))
        return None

    def get(self, key: str, span: Span) -> tuple[memoryview, Info] | None:
        options: dict[str, Any] = {}
        if span is not None:
            start, size = span
            options["range"] = {"suffix": size} if start < 0 else (start, start + size)
        with suppress(FileNotFoundError), _translating(key):
            reply = self._store.get(key, options=options)
            info = _info(reply.meta)
            return memoryview(reply.bytes()), info
        return None

    def put(self, key: str, content: Any) -> None:
        with _translating(key):
            self._store.put(key, content, use_multipart=False)

    def children(self, prefix: str) -> set[str]:
        """The keys and the folders directly in a folder."""
        with suppress(FileNotFoundError), _translating(prefix):
            found = self._store.list_with_delimiter(prefix or None)
            keys = (meta["path"] for meta in found["objects"])
            return {*keys, *found["common_prefixes"]} - {prefix}
        return set()

    def listing(
        self, prefix: str, after: str | None, last: str | None
    ) -> Iterator[tuple[str, Info]]:
        """The keys in a folder that sort between these two."""
        with suppress(FileNotFoundError), _translating(prefix):
            for page in self._store.list(prefix or None, offset=after, chunk_size=_KEYS_PER_PAGE):
                for meta in page:
                    if last is not None and meta["path"] > last:
                        return
                    yield meta["path"], _info(meta)


def _info(meta: dict[str, Any]) -> Info:
    return {
        "size": meta["size"],
        "ETag": meta["e_tag"] or "",
        "LastModified": meta["last_modified"],
    }


@contextmanager
def _translating(key: str) -> Iterator[None]:
    """A server's answer may quote the request's credentials, so only its code is passed on."""
    from obstore import exceptions

    try:
        yield
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError):
        raise PermissionError(f"S3 refused access to {key}") from None
    except exceptions.BaseError as error:
        code = re.search(r"<Code>(\w+)</Code>|status code: (\d+)", str(error))
        reason = (code[1] or code[2]) if code else "no answer"
        if reason in ("NoSuchBucket", "404"):
            raise FileNotFoundError(key) from None
        raise ConnectionError(f"The request to S3 for {key} failed ({reason})") from None
