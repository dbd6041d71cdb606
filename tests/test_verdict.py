"""The report's verdict, on small reports whose thresholds can be worked out by hand."""

import pytest

from streampca.report.verdict import number, percent, verdict

FAMILIAR = ("good", ["The data looks like the training data."])
INACCURATE = "The model's variances may be less accurate than the tolerance."
ERROR_GATE = "The mean error is above the gate of 0.5."
FLAGGED_GATE = "More rows are flagged than the 10.0% allowed."


def report(
    rows=10_000,
    skipped=0,
    training=False,
    confidence=0.99,
    flagged=0.02,
    error_ratio=1.0,
    expected_ratio=1.0,
    shift=0.0,
    worst=(3.0, 2.0, 1.0),
    t2=12.0,
    accurate=True,
    failed=(),
):
    """By default, new rows that raise no concern."""
    return {
        "rows": rows,
        "skipped_rows": skipped,
        "training": training,
        "limits": {"confidence": confidence, "squared_error": 2.0, "t2": 10.0},
        "flagged": {"share": flagged},
        "drift": {
            "error_ratio": error_ratio,
            "expected_error_ratio": expected_ratio,
            "mean_shift": shift,
        },
        "worst_rows": [{"row": 1234 + i, "squared_error": error} for i, error in enumerate(worst)],
        "t2": {"max": t2},
        "model": {"within_tolerance": accurate},
        "gates": {"max_error": 0.5, "max_flagged": 0.1, "failed": list(failed)},
    }


@pytest.mark.parametrize(
    ("key", "under", "over", "context", "phrase"),
    [
        # 2 c + 3 sqrt(c / scored), where c = 1 - confidence**2
        ("flagged", 0.0440, 0.0441, {}, "4.4% of the rows are flagged, where 2.0% would be"),
        ("flagged", 0.0440, 0.0441, {"training": True}, "4.4% of the rows"),
        ("flagged", 0.0821, 0.0822, {"skipped": 9900}, "8.2% of the rows"),
        ("flagged", 0.3930, 0.3931, {"confidence": 0.9}, "where 19.0% would be by chance"),
        # expected * (1.25 + 4 / sqrt(scored))
        ("error_ratio", 1.289, 1.291, {}, "The error is 1.29 times what it was in training."),
        ("error_ratio", 1.649, 1.651, {"skipped": 9900}, "The error is 1.65 times"),
        ("error_ratio", 2.579, 2.581, {"expected_ratio": 2.0}, "The error is 2.58 times"),
        # 0.2 + 3 / sqrt(scored)
        ("shift", 0.2299, 0.2301, {}, "The mean has moved by 0.23 times"),
        ("shift", 0.4999, 0.5001, {"skipped": 9900}, "The mean has moved by 0.5 times"),
        # Five times the limit
        ("worst", (10.0, 1.0), (10.01, 1.0), {}, "1 row fits very badly"),
        ("worst", (10.0, 1.0), (10.01, 1.0), {"training": True}, "The worst is row 1,234."),
        ("t2", 50.0, 50.1, {}, "has a T² of 50.1, where the limit is 10."),
        ("t2", 50.0, 50.1, {"training": True}, "has a T² of 50.1"),
        ("accurate", True, False, {}, INACCURATE),
        ("accurate", True, False, {"training": True}, INACCURATE),
    ],
)
def test_each_concern_starts_at_its_threshold(key, under, over, context, phrase):
    assert verdict(report(**context, **{key: under}))[0] == "good"
    level, [reason] = verdict(report(**context, **{key: over}))
    assert level == "warn"
    assert phrase in reason


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, FAMILIAR),
        ({"error_ratio": None, "shift": None}, FAMILIAR),
        (
            {"training": True, "error_ratio": 9.0, "shift": 9.0},
            ("good", ["No row stands far out."]),
        ),
        ({"failed": ["max_error"]}, ("bad", [ERROR_GATE])),
        ({"failed": ["max_flagged"], "training": True}, ("bad", [FLAGGED_GATE])),
    ],
    ids=["new rows", "drift unknown", "training cannot drift", "error gate", "flagged gate"],
)
def test_whole_verdicts(changes, expected):
    assert verdict(report(**changes)) == expected


@pytest.mark.parametrize(
    ("worst", "rows", "start"),
    [
        ((30.0, 20.0, 1.0), 100, "2 rows fit"),
        ((30.0, 20.0, 11.0), 100, "At least 3 rows fit"),
        ((30.0, 20.0, 11.0), 3, "3 rows fit"),
    ],
)
def test_the_count_of_far_rows_is_a_bound_if_the_list_ran_out(worst, rows, start):
    _, [reason] = verdict(report(worst=worst, rows=rows))
    assert reason.startswith(start)


def test_the_gravest_reasons_come_first():
    concerns = {"flagged": 0.5, "error_ratio": 3.0, "shift": 2.0, "worst": (99.0, 1.0), "t2": 80.0}
    failed = ["max_error", "max_flagged"]
    assert verdict(report(**concerns, accurate=False, failed=failed)) == (
        "bad",
        [
            ERROR_GATE,
            FLAGGED_GATE,
            "50.0% of the rows are flagged, where 2.0% would be by chance.",
            "The error is 3 times what it was in training.",
            "The mean has moved by 2 times the training data's spread.",
            "1 row fits very badly, at over five times the error limit. The worst is row 1,234.",
            "The most extreme row has a T² of 80, where the limit is 10.",
            INACCURATE,
        ],
    )


@pytest.mark.parametrize(
    ("spell", "value", "text"),
    [
        (number, None, "–"),
        (number, 0.12345, "0.123"),
        (number, 12345.6, "12,346"),
        (number, 2e9, "2e+09"),
        (number, 2 * 10**9, "2,000,000,000"),
        (percent, None, "–"),
        (percent, 0.0, "0.0%"),
        (percent, 0.0004, "0.04%"),
        (percent, 0.9996, "99.96%"),
        (percent, 1.0, "100.0%"),
    ],
)
def test_figures_in_words(spell, value, text):
    assert spell(value) == text
