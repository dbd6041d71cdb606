"""What streampca should achieve, as bounds on figures drawn from a workload's results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

OURS = "streampca"


@dataclass(frozen=True)
class Result:
    """One row of a table. The accuracy is None for contenders that find no variances."""

    seconds: float
    peak_bytes: int | None
    error: float | None = None
    accurate: bool | None = None


Results = Mapping[str, Result]


@dataclass(frozen=True)
class Target:
    """A bound on a figure. `figure` raises KeyError if a contender that it needs did not run."""

    text: str
    figure: Callable[[Results], float]
    bound: float
    unit: str = "x"
    at_least: bool = False

    def verdict(self, results: Results) -> str:
        """A line that says met, missed or not measured."""
        try:
            value = self.figure(results)
        except KeyError:
            return f"not measured: {self.text}"
        met = value >= self.bound if self.at_least else value <= self.bound
        return f"{'met' if met else '**missed**'}: {self.text} ({value:,.4g}{self.unit})"


def faster(factor: float, *peers: str, subject: str = OURS) -> Target:
    """At least `factor` times as fast as the fastest of `peers`."""
    rival = peers[0] if len(peers) == 1 else "the fastest of " + "; ".join(peers)
    return Target(
        f"{subject} at least {factor:g}x as fast as {rival}",
        lambda results: min(results[peer].seconds for peer in peers) / results[subject].seconds,
        factor,
        at_least=True,
    )


def _ratio(field: str, noun: str, factor: float, other: str, subject: str) -> Target:
    return Target(
        f"{subject} at most {factor:g}x the {noun} of {other}",
        lambda results: getattr(results[subject], field) / getattr(results[other], field),
        factor,
    )


def time_within(factor: float, other: str, subject: str = OURS) -> Target:
    """At most `factor` times the time of another contender."""
    return _ratio("seconds", "time", factor, other, subject)


def error_within(factor: float, other: str) -> Target:
    """At most `factor` times the error of another contender."""
    return _ratio("error", "error", factor, other, OURS)


def peak_within(factor: float, other: str) -> Target:
    """At most `factor` times the peak memory of another contender."""
    return _ratio("peak_bytes", "peak memory", factor, other, OURS)


def peak_under(megabytes: float) -> Target:
    """A ceiling on streampca's peak memory."""
    text = f"peak memory under {megabytes:,g} MB"
    return Target(text, lambda results: results[OURS].peak_bytes / 1e6, megabytes, " MB")


def time_under(seconds: float) -> Target:
    """A ceiling on streampca's time."""
    return Target(f"under {seconds:g} s", lambda results: results[OURS].seconds, seconds, " s")


@dataclass(frozen=True)
class Accurate:
    """The target of keeping the default tolerance."""

    def verdict(self, results: Results) -> str:
        """A line that says met, missed or not measured."""
        if OURS not in results:
            return "not measured: within tolerance"
        return f"{'met' if results[OURS].accurate else '**missed**'}: within tolerance"
