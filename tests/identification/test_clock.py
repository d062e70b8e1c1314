"""What the index of a frame says about time."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import plants
import pytest
from helpers import assert_equal

import jax_bptt as jb
from jax_bptt.identification import clock, recordings

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(scope="module")
def plant():
    """`plants.delay`, from a version 1 file."""
    return jb.Plant.load(FIXTURES / "plant_v1.npz")


LOSSY = np.flatnonzero(np.random.default_rng(0).random(600) > 0.2)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([0, 1, 2, 5, 6, 7.0], [1, 1, 3, 1, 1, 1]),
        ([0, 1, 2, 0, 1, 2.0], [1, 1, -1, 1, 1, 1]),
        ([0, 1, 2.8, 3, 4, np.nan, 6], [1] * 7),
        (np.arange(40) // 10 * 1.0, [1] * 40),
        (np.floor(np.arange(40) * 1.3), [1] * 40),
        ([0, 1, 2, 2, 3, 4.0], [1, 1, 0, 1, 1, 1]),
        ([0, 1, 3, 4, 5, 5, 6, 7.0], [1] * 8),
        ([0, 1, 2, 5.97, 5.98, 5.99, 6, 7, 8, 9], [1] * 10),
        (np.flatnonzero(np.arange(99) % 10 != 9) / 10, ([1] * 8 + [2]) * 9 + [1] * 9),
        (np.flatnonzero(np.arange(99) % 10 != 9), ([1] * 8 + [2]) * 9 + [1] * 9),
        (LOSSY * 1.0, [*np.diff(LOSSY), 1]),
        (pd.period_range("2024-01", periods=5, freq="M").delete(2), [1, 2, 1, 1]),
        (["2024-01-01", "2024-01-02", "2024-01-04", "2024-01-05"], [1, 2, 1, 1]),
        (["left", "right", "left"], [1] * 3),
        (np.r_[:200, 240:440] // 10 * 1.0, [1] * 199 + [52] + [1] * 200),
        (pd.bdate_range("2024-01-01", periods=20), [1] * 20),
        (pd.bdate_range("2024-03-20", periods=20, tz="CET").delete(5), [1] * 4 + [2] + [1] * 14),
        (pd.bdate_range("2024-01-01", periods=20).strftime("%d/%m/%Y"), [1] * 20),
        (pd.date_range("2024-01-01", periods=10).delete([3, 4]), [1, 1, 3] + [1] * 5),
        (["10:00 early", "noon", "10:20 or so"], "cannot be read as times"),
        (["2024-01-01 10:00 ABC", "2024-01-01 11:00 ABST"], "zone ABC is unknown"),
        (np.floor(np.r_[:50, 59:99] * 1.3), [1] * 49 + [10] + [1] * 40),
        ([0, 1, 3, 4], [1, 2, 1, 1]),
        ([3, 0, 1, 2], [1] * 4),
        (pd.date_range("2024-03-31", periods=6, freq="h", tz="CET").delete(4), [1, 1, 1, 2, 1]),
        ([3, 2, 1.0], "run backwards"),
        (1.1 ** np.arange(40), "evenly spaced"),
    ],
)
def test_what_time_stamps_say(times, expected):
    recording = pd.Series(0, times)
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            clock.read(recording)
    else:
        assert clock.read(recording).strides.tolist() == expected


@pytest.mark.parametrize("period", [1.05, 0.95])
def test_whole_seconds_may_round_a_period(period):
    with pytest.warns(UserWarning, match="rounded"):
        found = clock.read(pd.Series(0, np.floor(np.arange(300) * period)))
    assert found.strides.tolist() == [1] * 300
    assert found.period == pytest.approx(period, 0.01)


def test_a_repeated_row_is_one_sample(plant):
    u, rows = plants.delay(1, 200)[0], np.r_[:90, 89:200]
    assert_equal(plant.simulate(pd.Series(u[rows], rows / 10)), plant.simulate(u)[rows])


def test_recordings_that_disagree_in_time_are_refused(plant):
    u, y = (pd.Series(x, np.arange(200) / 10) for x in plants.delay(1, 200))
    with pytest.raises(ValueError, match="different indexes"):
        jb.identify(u.iloc[:-5], y.iloc[5:])
    with pytest.raises(ValueError, match="different indexes"):
        plant.simulate(u.iloc[100:], y.iloc[50:100])
    with pytest.raises(ValueError, match=r"0\.2 apart .* earlier recording are 0\.1"):
        jb.identify([u, u.iloc[::2]], [y, y.iloc[::2]])
    assert recordings.paired(u.reset_index(drop=True), y)[1] == pytest.approx(0.1)
    timed = dataclasses.replace(plant, period=0.1)
    assert_equal(timed.simulate(u, y), plant.simulate(u.to_numpy(), y.to_numpy()))
    with pytest.raises(ValueError, match=r"0\.2 apart .* the model are 0\.1"):
        timed.simulate(u.iloc[::2])


TEN_MINUTES = pd.date_range("2024-03-30 20:00", periods=200, freq="10min").delete([50, 51])
SERIAL = np.asarray((TEN_MINUTES - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1))
FORMATS = [
    *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H.%M.%S", "%d-%b-%Y %H:%M:%S.%f"),
    *("%B %d, %Y %I:%M%p", "%a %b %d %H:%M:%S %Y", "%Y/%m/%d %H:%M", "%Y%m%dT%H%M%S", "%H:%M"),
    *("%y-%m-%d %H:%M", "%d/%m/%Y, %H:%M:%S", "%Y-%m-%d_%H:%M:%S"),
]
INDEXES = {
    **{form: TEN_MINUTES.strftime(form) for form in FORMATS},
    **{
        f"{zone} {form}": TEN_MINUTES.tz_localize("UTC").tz_convert(zone).strftime(form)
        for zone in ("Europe/Berlin", "Europe/London")
        for form in (
            "%d.%m.%Y %H:%M %Z",
            "%d/%m/%y %H:%M (%Z)",
            "%Y-%m-%d %H:%M %z %Z",
            "%Y-%m-%dT%H:%M:%S%z",
            "%a %b %d %H:%M:%S %Z %Y",
        )
    },
    **{f"serial to {places} places": SERIAL.round(places) for places in (4, 5, 9)},
    "times of day": TEN_MINUTES.time,
    "objects": TEN_MINUTES.astype(object),
}


@pytest.mark.parametrize("form", INDEXES)
def test_the_forms_of_one_index(form):
    found = clock.read(pd.Series(0, INDEXES[form]))
    assert found.strides.tolist() == [1] * 49 + [3] + [1] * 148
    assert found.period == pytest.approx(600, 1e-3)


def test_serial_dates_suit_a_model_whose_period_is_in_days_or_in_seconds():
    found = clock.read(pd.Series(0, SERIAL.round(5)))
    for period in (600, 1 / 144):
        found.require_period(period, "the model")
    for period in (720, 1 / 120):
        with pytest.raises(ValueError, match="apart"):
            found.require_period(period, "the model")
    assert clock.read(pd.Series(0, 45_000 + np.arange(99) / 100)).period == pytest.approx(0.01)


@pytest.mark.parametrize("count", [8, 60, 800])
@pytest.mark.parametrize("minutes", [8, 9.5, 10.5, 12])
def test_a_slightly_other_period_is_refused(minutes, count):
    found = clock.read(pd.Series(0, 60.0 * minutes * np.arange(count)))
    with pytest.raises(ValueError, match="the model are 600 apart"):
        found.require_period(600, "the model")


@pytest.mark.filterwarnings("ignore:The time stamps are taken")
@pytest.mark.parametrize("count", [70, 100, 800])
def test_jitter_and_coarse_stamps_keep_their_period(count):
    random, rows = np.random.default_rng(count), np.arange(count)
    for period, times in [
        *((600, 600 * (rows + random.uniform(-0.25, 0.25, count))) for _ in range(20)),
        *((period, np.floor(period * rows + 0.37)) for period in (0.1, 0.25, 0.7, 1.05, 1.3, 2.5)),
    ]:
        found = clock.read(pd.Series(0, times))
        found.require_period(period, "the model")
        with pytest.raises(ValueError, match="apart"):
            found.require_period(1.5 * period, "the model")


def test_whole_numbers_are_times_unless_they_count_the_rows():
    periods = [clock.read(pd.Series(0, step * np.arange(50))).period for step in (1, 10)]
    assert periods == [None, 10]
