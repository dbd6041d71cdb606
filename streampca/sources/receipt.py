"""What reading some rows has shown besides their values."""

from __future__ import annotations

from dataclasses import dataclass, field

from streampca.errors import SourceChanged
from streampca.sources.checksum import Checksum
from streampca.sources.digests import WRAP


def changed(name: str, how: str) -> SourceChanged:
    return SourceChanged(
        f"{name} {how} since it was opened, or a worker does not see the same files."
    )


@dataclass
class Receipt:
    """Readers fill it in. Those of a pass's blocks merge, in order, like any of its results.

    Its keys name stretches of rows, as `Part.key` does.
    """

    # Whether the job will check the content before it commits, so that a new time stamp can pass.
    tolerant: bool = False
    checksums: dict[str, Checksum] = field(default_factory=dict)
    openings: dict[str, int] = field(default_factory=dict)  # Digests of each source's early rows.
    restamped: tuple[str, ...] = ()  # The sources in which a new time stamp was let pass.
    filled: int = 0  # Absent chunks that were read as the fill value.

    def restamp(self, name: str) -> None:
        """Note that a file has its listed size, but another time or ETag."""
        if not self.tolerant:
            raise changed(name, "was written again")
        self.restamped += (name,)

    def add(self, key: str, checksum: Checksum) -> None:
        earlier = self.checksums.get(key)
        self.checksums[key] = checksum if earlier is None else earlier.merge(checksum)

    def merge(self, later: Receipt) -> Receipt:
        restamped = tuple(dict.fromkeys(self.restamped + later.restamped))
        filled = self.filled + later.filled
        both = Receipt(self.tolerant, dict(self.checksums), dict(self.openings), restamped, filled)
        for key, checksum in later.checksums.items():
            both.add(key, checksum)
        for key, digest in later.openings.items():
            both.openings[key] = (both.openings.get(key, 0) + digest) % WRAP
        return both

    def absorb(self, whole_pass: Receipt, name: str) -> None:
        """Take in a whole pass, which must have read the same values as any before it."""
        for key, checksum in whole_pass.checksums.items():
            if self.checksums.setdefault(key, checksum) != checksum:
                raise changed(name, "has given other values")
        self.openings |= whole_pass.openings
        self.restamped += whole_pass.restamped
        self.filled = max(self.filled, whole_pass.filled)
