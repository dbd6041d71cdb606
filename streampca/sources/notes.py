"""The notes by which streampca knows its own Zarr outputs, and whether they are complete."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from streampca.location import Location

#: The group's attribute that holds them, as JSON text.
NOTES = "streampca"


def output_notes(attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    return json.loads(attributes[NOTES]) if NOTES in attributes else None


def notes_at(location: Location) -> dict[str, Any] | None:
    """None if there is no output of streampca's there."""
    try:
        return output_notes(json.loads((location / "zarr.json").content() or "")["attributes"])
    except (ValueError, KeyError, TypeError):
        return None
