"""Nights with faults and routine events, in a growing Zarr array and in daily Parquet files."""

import csv
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

import streampca
from streampca import BusyError, InputError, jobs
from streampca import cli as command_line
from streampca.monitoring.ledger import STEPS_KEPT
from streampca.sources import recognition
from tests.events import before_read, counting_reads
from tests.plant import LEVELS, MIXING, NAMES, WIDTH, Plant, history, readings
from tests.reference import read


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["zarr", "parquet"])
def plant(request):
    return Plant(request.param)


def with_fault(x, rows=slice(100, 200), sensor=5):
    x[rows, sensor] += 3
    return x


def test_one_wild_reading_is_not_learned_and_blinds_nothing(plant):
    limit = plant.run_in().night().report["limits"]["squared_error"]
    x = plant.healthy()
    x[77, 2] = -9999
    result = plant.night(x)
    assert result.passed and result.rows_fitted == len(x) - 1
    [note] = result.notes
    assert note.startswith("1 row is far out") and note.endswith(f"blame: {plant.sensor(2)}.")
    assert history()[-1]["notes"] == [note]
    for name in ("history.html", "latest/report.html"):
        assert "1 row is far out" in Path("watch", name).read_text()
    plant.assert_model_is_of(*range(6), np.delete(x, 77, 0))

    result = plant.night(with_fault(plant.healthy()))
    assert result.report["limits"]["squared_error"] == pytest.approx(limit, rel=0.1)
    assert result.failed_gates == ("max_flagged",) and result.rows_fitted == 0
    [reason] = result.reasons
    when = (
        "2027-01-08 05:00:00 to 2027-01-08 09:57:00"
        if plant.layout == "parquet"
        else "3,460 to 3,559"
    )
    assert when in reason and reason.endswith(f"Most to blame: {plant.sensor(5)}.")
    retry = plant.monitor()
    assert (retry.failed_gates, retry.reasons, retry.outputs) == (
        result.failed_gates,
        (reason,),
        (),
    )
    assert plant.night().passed and plant.monitor().passed
    plant.assert_model_is_of(*range(6), np.delete(x, 77, 0), 8)
    assert [line["passed"] for line in history()] == [True] * 7 + [False, True]


@pytest.mark.parametrize("value", [-9999, 1e300, np.inf])
@pytest.mark.parametrize("standardize", [False, True])
def test_wild_readings_in_the_first_batch(value, standardize):
    plant, x = Plant("zarr", standardize=standardize), readings(480, 0)
    wild = [3, 200, 201, 202, 203, 204, 205, 400]
    x[wild, 2] = value
    result = plant.night(x)
    assert result.passed and result.rows_fitted == 472
    assert result.report["limits"]["method"] == "provisional"
    assert "provisional" in Path("watch/latest/report.html").read_text()
    np.testing.assert_allclose(
        streampca.load("watch/model.npz").mean_, np.delete(x, wild, 0).mean(0)
    )


def test_a_second_state_in_the_first_batch_takes_a_word_from_the_user():
    plant, x = Plant("zarr", n_components=4), readings(480, 0)
    x[:90, :4] += 40
    assert "lie far from the others" in plant.night(x).reasons[0]
    plant.assert_model_is_of(x[90:])
    assert plant.monitor(accept=True).passed
    plant.assert_model_is_of(x)


@pytest.mark.parametrize(
    "direction", [np.eye(WIDTH)[9] * 0.3, MIXING[0]], ids=["sensor", "process"]
)
@pytest.mark.slow(cases=2)
def test_a_slow_drift_fails_and_can_be_accepted(plant, direction):
    plant.run_in()
    for night in range(1, 21):
        result = plant.night(plant.healthy() + 0.12 * night * direction)
        if not result.passed:
            break
    assert result.failed_gates == ("max_drift",) and 9 <= night <= 14
    assert direction[9] != 0.3 or result.reasons[0].endswith(f"Most to blame: {plant.sensor(9)}.")
    assert "has drifted" in history()[-2]["notes"][0]
    assert not plant.night(plant.healthy() + 0.12 * night * direction).passed
    assert plant.monitor(accept=True).passed and plant.monitor(accept=True).outputs == ()
    plant.assert_model_is_of(-2, -1)
    assert all(plant.night(plant.healthy() + 0.12 * night * direction).passed for _ in range(7))


@pytest.mark.parametrize("missing", ["error", "drop", "mean"])
def test_a_dead_sensor_fails_its_night_alone(plant, missing):
    plant.options["missing"] = missing
    x = plant.run_in(2).healthy()
    x[:, 4] = np.nan
    result = plant.night(x)
    assert "max_stuck" in result.failed_gates and "dead" in result.reasons[0]
    assert plant.sensor(4) in result.reasons[0]
    assert result.reasons[0].replace("'", "&#39;") in Path("watch/latest/report.html").read_text()
    assert plant.night().passed
    plant.assert_model_is_of(0, 1, 3)


def test_a_sensor_that_stays_dead_is_accepted_and_may_come_back(plant):
    x = plant.run_in(2).healthy()
    x[30:, 4] = np.nan
    assert not plant.night(x).passed
    assert plant.monitor(accept=True).rows_fitted == len(x)
    assert plant.night().rows_fitted == len(x)
    means = streampca.load("watch/model.npz").mean_
    np.testing.assert_allclose(
        np.delete(means, 4), np.delete(np.vstack(plant.nights[2:]), 4, 1).mean(0)
    )


@pytest.mark.parametrize("how", ["absent", "null", "renamed"])
def test_a_column_that_is_gone_is_a_dead_sensor(how):
    plant = Plant("parquet").run_in(2)

    def night_without_it():
        plant.add()
        frame = pd.read_parquet(file := plant.file(len(plant.nights) - 1))
        changed = {
            "absent": frame.drop(columns="s0"),
            "null": frame.assign(s0=None),
            "renamed": frame.rename(columns={"s0": "other"}),
        }
        changed[how].to_parquet(file)
        return plant.monitor()

    reason = night_without_it().reasons[0]
    assert "dead" in reason and reason.endswith("'s0'.")
    assert plant.monitor(accept=True).features_used == WIDTH - 1
    assert night_without_it().passed
    means = streampca.load("watch/model.npz").mean_
    np.testing.assert_allclose(means[1:], np.vstack(plant.nights[2:]).mean(0)[1:])
    # A first run on all those files skips the rows with gaps.
    plant.night()
    assert jobs.monitor(plant.source, "anew", n_components=3).rows_fitted == 3 * plant.n_rows


def test_accept_judges_no_new_rows():
    plant = Plant("zarr").run_in(1)
    result = plant.night(accept=True)
    assert result.rows == 0 and "nothing to accept" in result.notes[0]


def test_a_large_step_in_the_mean_fails_at_once():
    plant = Plant("zarr", max_flagged=1, max_drift=0.3).run_in(6)
    assert plant.night(plant.healthy() + 2 * MIXING[0]).failed_gates == ("max_drift",)
    assert plant.night().passed


def test_a_short_night_passes_with_a_note():
    plant = Plant("zarr").run_in(3)
    result = plant.night(readings(20, 9))
    assert result.passed and result.notes == ("Only 20 new rows have come, where 480 are usual.",)


def test_blame_falls_on_the_faulty_sensor_and_not_on_those_that_move_with_it():
    random = np.random.default_rng(0)
    for day in range(2):  # The first sensor carries most of the one component.
        x = random.normal(size=(480, 1)) * [3, 1, 0.5, 0.5] + 0.1 * random.normal(size=(480, 4))
        x[100:200, 0] += 3 * day
        np.save(f"{day}.npy", x)
        result = jobs.monitor("*.npy", "watch", n_components=1)
    assert result.reasons[0].endswith("Most to blame: 'feature 0'.")


@pytest.mark.parametrize(
    ("rows", "sensors", "value", "gate", "words"),
    [
        (slice(10, None), slice(None), np.nan, "max_skipped", "470 of 480 rows are skipped"),
        (slice(None), slice(None), np.nan, "max_skipped", "They lack every feature"),
        (slice(None), slice(None), LEVELS, "max_stuck", "16 of 16 features are frozen"),
        (slice(150, None), 0, LEVELS[0], "max_stuck", "1 of 16 features is frozen"),
        (slice(150, 250), 0, LEVELS[0], "max_stuck", "1 of 16 features is frozen"),
    ],
)
def test_skipped_rows_and_frozen_sensors(plant, rows, sensors, value, gate, words):
    x = plant.run_in(2).healthy()
    x[rows, sensors] = value
    result = plant.night(x)
    assert gate in result.failed_gates and words in result.reasons[0]
    assert plant.night().passed
    plant.assert_model_is_of(0, 1, 3)


def test_a_short_fault_among_missed_nights(plant):
    plant.run_in()
    for night in range(6):
        plant.add(with_fault(plant.healthy()) if night == 2 else None)
    result = plant.monitor()
    assert result.flagged_rows < 0.1 * result.rows and result.failed_gates == ("max_flagged",)
    plant.assert_model_is_of(*range(7), 8, 9, 10)


def test_a_short_fault_across_midnight(plant):
    plant.run_in()
    plant.add(with_fault(plant.healthy(), slice(-30, None)))
    plant.add(with_fault(plant.healthy(), slice(30)))
    assert not plant.night().passed
    plant.assert_model_is_of(*range(5), 7)


@pytest.mark.parametrize("half_life", [None, 1000])
@pytest.mark.slow(cases=2)
def test_corrections_and_backfills_after_retention(plant, half_life):
    plant.options["half_life"] = half_life
    plant.run_in(STEPS_KEPT + 5)
    wrong, right = with_fault(plant.healthy()), plant.healthy()
    assert not plant.night(wrong).passed
    plant.night()
    plant.delete_before(6)
    assert plant.night().rows == plant.n_rows
    plant.write(12, right)  # It had failed.
    plant.write(9, readings(plant.n_rows, 999))  # It had been learned.
    assert plant.monitor().rows_fitted == 2 * plant.n_rows
    plant.night()
    x = np.vstack(plant.nights)
    expected = streampca.IncrementalPCA(3, half_life=half_life).fit(x)
    found = streampca.load("watch/model.npz")
    np.testing.assert_allclose(found.explained_variance_, expected.explained_variance_, rtol=1e-10)
    assert len(list(Path("watch/state").glob("batch-*"))) <= len(plant.nights) - 3


def test_a_file_that_comes_late_or_is_damaged():
    plant = Plant("parquet").run_in(3)
    plant.add()
    plant.file(3).unlink()
    plant.night()
    plant.write(3, plant.nights[3])
    assert plant.monitor().rows_fitted == plant.n_rows
    plant.add()
    plant.file(5).write_bytes(plant.file(5).read_bytes()[:999])
    for _ in range(2):
        assert plant.monitor().failed_gates == ("unreadable",)
    assert plant.night().passed
    plant.write(5, plant.nights[5])
    assert plant.monitor().passed
    plant.assert_model_is_of(*range(7))


@pytest.mark.parametrize(
    ("damage", "nights_before"),
    [("empty", 0), ("in the middle", 0), ("in the middle", 1), ("other columns", 1)],
)
def test_a_bad_file_fails_one_run(damage, nights_before):
    plant = Plant("parquet").run_in(nights_before)
    plant.add()
    plant.add()
    file = plant.file(nights_before)
    if damage == "other columns":
        pd.read_parquet(file).add_prefix("x").to_parquet(file)
    elif damage == "empty":
        file.write_bytes(b"")
    else:
        with file.open("r+b") as content:
            content.seek(pq.read_metadata(file).row_group(0).column(3).data_page_offset)
            content.write(b"\xff" * 40)
    assert plant.monitor().failed_gates == ("unreadable",)
    result = plant.night()
    assert result.passed and result.notes[0].startswith("Still left out: ")
    assert len(jobs.readable(plant.source, "watch")) == len(plant.nights) - 1
    plant.assert_model_is_of(*(n for n in range(len(plant.nights)) if n != nights_before))


@pytest.mark.parametrize("layout", ["zarr", "parquet"])
def test_data_that_is_moved_is_not_judged_again(layout):
    os.mkdir("old")
    os.chdir("old")
    plant = Plant(layout).run_in(2)
    assert not plant.night(with_fault(plant.healthy())).passed
    os.chdir("..")
    os.rename("old", "new")
    os.chdir("new")
    result = plant.night()
    assert result.passed and result.rows == plant.n_rows
    plant.write(1, readings(plant.n_rows, 999))
    assert plant.monitor().rows == plant.n_rows
    plant.assert_model_is_of(0, 1, 3)


def test_an_array_rewritten_without_its_first_rows_is_judged_again():
    plant = Plant("zarr").run_in(3)
    zarr.create_array("x.zarr", data=np.vstack(plant.nights[1:]), overwrite=True)
    assert "1,440 rows have changed" in plant.monitor().notes[0]
    plant.assert_model_is_of(1, 2)


def test_what_the_command_prints(capsys):
    for day in range(3):
        times = pd.date_range(f"2027-03-0{day + 1}", periods=400, freq="min", tz="Europe/Berlin")
        x = with_fault(readings(400, day), slice(300, 400 if day == 1 else 0))
        frame = pd.DataFrame(x, columns=NAMES).assign(when=times, site="north")
        (frame.assign(s1="off") if day == 2 else frame).to_parquet(f"{day}.parquet")
        columns = ",".join(NAMES)
        command_line.run(["monitor", "*.parquet", "--out", "w", "-k", "3", "--columns", columns])
    out = capsys.readouterr().out
    assert "400 rows x 16 features" in out and "from 2027-03-02 04:00:00 UTC to" in out
    assert "not numbers" in out and "columns=" not in out
    assert "2027-03-02 05:39 UTC" in Path("w/history.html").read_text()


def test_a_model_without_a_record_is_adopted_with_a_warning(caplog):
    plant = Plant("zarr")
    jobs.fit(readings(480, 9), "watch/model.npz", n_components=3)
    plant.night()
    assert "all rows count as new" in caplog.text
    plant.assert_model_is_of(readings(480, 9), 0)


def test_touched_or_copied_rows_do_not_count_twice():
    plant = Plant("parquet").run_in(3)
    os.utime(plant.file(1))
    assert plant.monitor().rows == 0
    shutil.copy(plant.file(1), "days/copy.parquet")
    assert plant.monitor().failed_gates == ("copied",)
    assert plant.night().passed
    plant.assert_model_is_of(*range(4))


def test_revert(plant):
    plant.run_in(STEPS_KEPT + 3)
    before = streampca.load("watch/model.npz")
    plant.night()
    plant.night(with_fault(plant.healthy()))
    result = plant.monitor(revert=True)
    assert result.passed and "before run 11, whose 480 rows stay out" in result.notes[0]
    assert [line["run"] for line in history()] == list(range(1, 14))
    assert history()[-1]["reverted_run"] == 11
    np.testing.assert_array_equal(streampca.load("watch/model.npz").components_, before.components_)
    assert plant.monitor().rows == 0
    plant.monitor(revert=True)
    plant.night()
    plant.assert_model_is_of(*range(9), 12)
    assert len(list(Path("watch/models").iterdir())) <= STEPS_KEPT + 1
    with pytest.raises(InputError, match="no earlier model"):
        for _ in range(STEPS_KEPT):
            plant.monitor(revert=True)


def test_reverting_an_accept_and_a_correction(plant):
    plant.run_in(3)
    plant.night(plant.healthy() + 5)
    plant.monitor(accept=True)
    plant.monitor(revert=True)
    plant.assert_model_is_of(0, 1, 2)
    plant.write(1, readings(plant.n_rows, 999))
    plant.monitor()
    plant.monitor(revert=True)
    plant.night()
    plant.assert_model_is_of(0, 2, 4)


def test_rows_that_arrive_during_a_run_wait_for_the_next(plant):
    plant.run_in(2).add()
    with before_read(1, lambda: plant.add(plant.healthy() + 9)):
        assert plant.monitor(workers=1).rows_fitted == plant.n_rows
    assert not plant.monitor().passed
    plant.assert_model_is_of(0, 1, 2)


def test_a_second_job_is_refused(plant):
    def second():
        for job in (plant.monitor, lambda: jobs.update(plant.source, "watch/model.npz")):
            with pytest.raises(BusyError):
                job()

    plant.run_in(1).add()
    with before_read(1, second):
        plant.monitor(workers=1)


def run_until_killed(nth, job):
    """In a process that is killed before its nth rename. Other tests kill the writers of groups."""

    def dying(real):
        def rename(source, target, **more):
            nonlocal nth
            nth -= ".zarr/" not in str(target)
            if nth < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            real(source, target, **more)

        return rename

    def doomed():
        os.rename, os.replace = dying(os.rename), dying(os.replace)
        job()

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize("step", ["first", "night", "failing", "accept", "revert"])
@pytest.mark.slow(cases=2)
def test_a_kill_before_each_rename(step):
    plant = Plant("parquet", 250).run_in(0 if step == "first" else 2)
    if step == "accept":
        plant.night(plant.healthy() + 5)
    elif step != "revert":
        plant.add(plant.healthy() + 5 * (step == "failing"))
    settings = {step: True} if step in ("accept", "revert") else {}
    Path("watch").mkdir(exist_ok=True)
    shutil.copytree("watch", "before")

    def outcome():
        result = plant.monitor(**settings)
        lines = [{**line, "created": None} for line in history()]
        latest = json.loads(Path("watch/latest/report.json").read_text())["flagged_rows"]
        model_id = jobs.info("watch/model.npz")["model_id"]
        return result.failed_gates, result.reasons, model_id, lines, latest

    expected = outcome()
    for nth in range(1000):
        shutil.rmtree("watch")
        shutil.copytree("before", "watch")
        if not run_until_killed(nth, lambda: plant.monitor(**settings)):
            break
        assert outcome() == expected
    assert nth >= 3


@pytest.mark.parametrize("kind", ["gaussian", "heavy-tailed", "autocorrelated"])
@pytest.mark.slow(cases=1)
def test_healthy_nights_flag_what_the_limits_promise(kind):
    plant = Plant("zarr", 1000)
    _, *results = (plant.night(x) for x in np.split(readings(41_000, 3, kind), 41))
    assert all(result.passed for result in results)
    assert 0.01 < np.mean([result.flagged_rows for result in results]) / 1000 < 0.03
    assert sum(result.rows_fitted for result in results) > 0.998 * 40_000


def test_a_night_looks_only_at_its_own_rows(plant, monkeypatch):
    plant.run_in(12).add()
    opened, real = [], recognition._open
    monkeypatch.setattr(
        recognition, "_open", lambda *given: opened.append(given[0]) or real(*given)
    )
    with counting_reads() as heights:
        plant.monitor()
    assert sum(heights) <= 4 * plant.n_rows and len(set(opened)) == 1


def test_the_files_of_a_night(cli):
    names = ["=cmd|x", "+1", "温度, °C", *NAMES[3:]]
    for day in range(2):
        x = readings(400, day)
        x[[7, 8, 9], [0, 1, 2]] += 4 * day
        times = pd.date_range(f"2027-03-0{day + 1}", periods=400, freq="min")
        frame = pd.DataFrame(x, columns=names).assign(when=times)
        frame.to_parquet(f"{day}.parquet")
        Path("job.toml").write_text(f"source = '*.parquet'\nout = 'watch'\ncolumns = {names!r}")
        result = cli("monitor", "--config", "job.toml", "-k", 3)
    with open("watch/latest/flagged.csv", encoding="utf-8-sig", newline="") as file:
        rows = {int(row["row"]): row for row in csv.DictReader(file)}
    assert [rows[i]["feature_1"] for i in (7, 8, 9)] == ["'=cmd|x", "'+1", "温度, °C"]
    assert (rows[7]["source"], rows[7]["when"]) == ("1.parquet", "2027-03-02 00:07:00")

    errors = xr.open_zarr("watch/latest/errors.zarr")
    assert (
        np.flatnonzero(errors.flagged).tolist() == sorted(rows) and len(rows) == result.flagged_rows
    )
    limits = errors.flagged.attrs
    is_over = (errors.squared_error > limits["squared_error_limit"]) | (
        errors.t2 > limits["t2_limit"]
    )
    np.testing.assert_array_equal(errors.flagged, is_over)
    np.testing.assert_array_equal(errors.when, times)
    assert read("watch/latest/scores.zarr", "scores").shape == (400, 3)
    assert history()[-1]["rows_learned"] == result.rows_fitted
    assert Path("watch/reports/run-1.csv").exists()


def test_options_that_change(plant, cli):
    plant.run_in(5)
    assert plant.night().report["limits"]["method"] == "judged"
    result = plant.night(n_components=4)
    assert (result.components, result.report["limits"]["method"]) == (4, "provisional")
    plant.options = {}
    assert plant.night().components == 4
    plant.add()
    assert cli("monitor", plant.source, "--out", "watch", "--dry-run").rows == plant.n_rows
    assert (
        "--standardize"
        in cli("monitor", plant.source, "--out", "watch", "--standardize", code=2).err
    )


def test_what_is_refused(cli):
    np.save("x.npy", readings(300, 0))
    assert (
        "streampca monitor" in cli("run", "x.npy", "--out", "o", "--max-flagged", 0.1, code=2).err
    )
    with pytest.raises(InputError, match="no telling which rows are new"):
        jobs.monitor(readings(300, 0), "watch")
    cli("monitor", "x.npy", "--out", "watch", "-k", 2)
    jobs.fit("x.npy", "watch/model.npz", n_components=5)
    assert "not the model that" in cli("monitor", "x.npy", "--out", "watch", code=2).err
    Path("mine").mkdir()
    Path("mine/history.html").write_text("mine")
    cli("monitor", "x.npy", "--out", "mine", code=2)
    assert Path("mine/history.html").read_text() == "mine"


def test_a_masked_grid_with_times():
    for day in range(3):
        x = readings(240, day).reshape(240, 4, 4)
        x[:, 0, :2] = np.nan
        times = pd.date_range(f"2027-03-0{day + 1}", periods=240, freq="6min")
        data = xr.DataArray(x, {"time": times, "lat": range(4), "lon": range(4)}, name="v")
        data[50:150, 2, 3] += 5 * (day == 2)
        data.to_zarr("x.zarr", **({"append_dim": "time"} if day else {}), consolidated=False)
        result = jobs.monitor("x.zarr", "watch", n_components=3)
    assert "2027-03-03 05:00:00" in result.reasons[0] and "lat=2, lon=3" in result.reasons[0]
    assert zarr.open_array("watch/latest/errors.zarr/flagged")[50:150].all()


def test_an_object_store(s3):
    plant = Plant("zarr")
    for x in (None, None, plant.healthy() + 5):
        plant.add(x)
        result = jobs.monitor("x.zarr", "s3://bucket/watch", n_components=3)
    assert not result.passed and len(s3.cat("bucket/watch/history.jsonl").splitlines()) == 3
    assert jobs.info("s3://bucket/watch/model.npz")["rows"] == 2 * plant.n_rows
