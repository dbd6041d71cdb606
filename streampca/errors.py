"""The exceptions and the warning that callers can catch, and whose fault a failure is.

A failure is either the input's or the world's. The first is an `InputError`, and a retry would
meet it again. The second is raised as it came, and keeps all finished work for a retry.

Messages quote options as `name=value`, in backticks. The command line rewrites those as flags.
"""

import errno
from importlib import import_module
from typing import Any

_NETWORK_LIBRARIES = ("aiobotocore", "aiohttp", "azure", "botocore", "gcsfs", "google", "requests")


class InputError(ValueError):
    """The data, an option or a path is unusable. The message says what to change.

    Examples
    --------
    >>> from streampca import IncrementalPCA
    >>> try:
    ...     IncrementalPCA(solver="eigen").fit([[0.0], [1.0]])
    ... except InputError as error:
    ...     print(error)
    `solver='eigen'` is not valid: give one of auto, covariance, svd, krylov.
    """


class SourceChanged(OSError):
    """A source is not what it was when it was opened."""


class BusyError(RuntimeError):
    """Another job is writing the same output.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca import jobs
    >>> try:
    ...     result = jobs.fit(np.eye(3), "model.npz")
    ... except BusyError:
    ...     print("The last job is still running.")
    """


class AccuracyWarning(UserWarning):
    """The result may miss the tolerance; `variance_error_` says by how much.

    Examples
    --------
    To fail instead:

    >>> import warnings
    >>> warnings.simplefilter("error", AccuracyWarning)
    """


def is_outage(error: BaseException | None) -> bool:
    """Whether a failure, or one that caused it, is the system's or the network's."""
    if error is None or isinstance(error, InputError):
        return False
    if type(error).__module__.partition(".")[0] in _NETWORK_LIBRARIES:
        return True
    if isinstance(error, MemoryError | SourceChanged | ConnectionError | TimeoutError):
        return True
    if isinstance(error, OSError):
        # Libraries report bad bytes as a bare OSError, with no number or a negative one of their
        # own. EINVAL comes from seeking to where bad bytes point.
        from_system = (error.errno or 0) > 0 and error.errno != errno.EINVAL
        if from_system or isinstance(error, PermissionError):
            return True
    return is_outage(error.__cause__)


def require(module: str, extra: str) -> Any:
    """Import an optional library, or name the extra that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs {module}, which cannot be imported ({error}). "
            f"Install streampca with its '{extra}' extra: pip install '.[{extra}]' in a checkout."
        ) from error
