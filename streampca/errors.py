"""The exceptions and the warning that callers can catch.

Messages quote options as `name=value`, in backticks. The command line rewrites those as flags.
"""

from importlib import import_module
from typing import Any


class InputError(ValueError):
    """The data, an option or a path is unusable. The message says what to change."""


class BusyError(RuntimeError):
    """Another job is writing the same output."""


class AccuracyWarning(UserWarning):
    """The result may miss the tolerance; `variance_error_` says by how much."""


def require(module: str, extra: str) -> Any:
    """Import an optional library, or name the extra that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"Install streampca with its '{extra}' extra: pip install '.[{extra}]' in a checkout."
        ) from error
