"""From a library's failure to read to a message that names the place and the way out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from streampca.errors import InputError, is_outage
from streampca.location import redact

# Words in which libraries say that bytes are wrong, and not merely of a kind that they lack.
_DAMAGE = re.compile("truncat|corrupt|checksum|crc|magic bytes|cut short|too short", re.IGNORECASE)


class Unreadable(InputError):
    """Stored bytes could not be decoded."""


@contextmanager
def reading(what: str, *, decoding: bool = False) -> Iterator[None]:
    """An outage is not bad input, and passes through.

    `decoding` says that the format is known to be readable, so that only damage can fail it.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_outage(error):
            raise
        reason = redact(str(error) or type(error).__name__).splitlines()[0][:300]
        if decoding or _DAMAGE.search(reason):
            raise damaged(what, reason) from error
        raise Unreadable(
            f"{what} cannot be read ({reason}). Check that the library that wrote it can read it "
            "here, with any plug-in that it needs; if not, restore it or write it again."
        ) from error


def damaged(what: str, reason: str) -> InputError:
    return Unreadable(f"{what} is damaged ({reason}). Restore it or write it again.")
