"""The alarms on simulated streams. benchmarks/alarms.py measures the rates on many more."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.streams import Stream, World
from calibmon.alarms.calibration import CalibrationDetector
from calibmon.alarms.evidence import Observation
from calibmon.alarms.history import History
from calibmon.stats.grouping import WHOLE
from calibmon.stats.measure import Summaries
from calibmon.stats.options import Options
from calibmon.stats.summary import summarise


def kinds(state):
    return [alarm.kind for alarm in state.alarms]


@pytest.mark.parametrize(
    "world",
    [
        World(),
        World(slope=0.6, intercept=0.3),
        World(mean=-5),
        World(groups=5),
        World(cluster_rows=10),
    ],
    ids=str,
)
def test_unchanged_streams_stay_quiet(world):
    for seed in range(3):
        stream = Stream(world, seed)
        assert not any(stream.add(world, rows).alarms for rows in [100] * 25 + [3000] * 10)


@pytest.mark.parametrize(
    ("world", "kind", "words"),
    [
        (World(slope=0.7), "calibration", "slope has gone from"),
        (World(intercept=0.4), "calibration", "under-predicts"),
        (World(intercept=-0.4), "calibration", "over-predicts"),
        (World(ood=0.05), "ood", "unlike the reference"),
        (World(spread=2.5), "confidence", "drifted up"),
    ],
    ids=str,
)
def test_a_change_alarms_soon_names_its_start_and_clears(world, kind, words):
    delays, starts = [], []
    for seed in range(9):
        stream = Stream(World(), seed)
        stream.run(World(), 1000, 6)
        delays.append(next(n for n in range(1, 30) if kind in kinds(stream.add(world, 1000))))
        (alarm,) = (each for each in stream.run(world, 1000, 2).alarms if each.kind == kind)
        assert words in alarm.message and "Next: " in alarm.message
        assert alarm.onset.raised_at == 6 + delays[-1]
        starts.append(any(f"since batch {position}." in alarm.message for position in (6, 7, 8)))
        assert not stream.run(World(), 1000, 12).alarms
    assert np.median(delays) <= (1 if kind == "ood" else 3)
    assert sum(starts) >= 7


def test_a_broken_batch_does_not_hide_the_next():
    for seed in range(3):
        stream = Stream(World(), seed)
        for quiet in (12, 5, 5):
            assert not stream.run(World(), 1000, quiet).alarms
            assert "ood" in kinds(stream.add(World(ood=0.3, mean=0), 1000))


def test_evidence_adds_up_across_small_batches():
    stream = Stream(World(), 0)
    assert not stream.add(World(intercept=0.5), 100).alarms
    assert kinds(stream.run(World(intercept=0.5), 100, 30)) == ["calibration"]


def test_a_trifle_on_a_million_rows_is_no_alarm():
    stream = Stream(World(), 0, reference_rows=1_000_000)
    assert not stream.add(World(mean=-1 + 0.015, intercept=0.05, ood=0.005), 1_000_000).alarms


def test_a_model_that_gets_better_is_no_alarm():
    assert not Stream(World(intercept=0.8), 0).run(World(), 20_000, 3).alarms


def test_a_rare_event_whose_odds_double_alarms():
    (alarm,) = (
        Stream(World(mean=-4.9, spread=0.8), 0, 50_000)
        .add(World(mean=-4.9, spread=0.8, intercept=0.7), 50_000)
        .alarms
    )
    assert "under-predicts" in alarm.message and "--method intercept" in alarm.message


def test_one_bad_slice_is_found_and_named():
    stream = Stream(World(groups=12), 0, reference_rows=24_000)
    alarms = stream.run(World(groups=12, first_group_shift=1.0), 6000, 3).alarms
    assert alarms[0].kind == "calibration"
    assert all("only in group = 0" in alarm.message for alarm in alarms)


@given(st.integers(0, 10**6), st.floats(-1, 1), st.sampled_from([(1, 1), (0.2, 0.2), (0.7, 1)]))
def test_the_quick_bound_hides_no_finding(seed, shift, coverage):
    random, world = np.random.default_rng(seed), World(intercept=shift, coverage=coverage)
    detector = CalibrationDetector.of(summarise(World().draw(2000, random), Options()))
    batches = [Summaries.of(world.draw(500, random), Options()) for _ in range(4)]
    windows = np.cumsum([detector.evidence(each, WHOLE) for each in batches], axis=0)
    found = detector.test(windows)
    material = found.p_value[found.effect >= detector.material]
    assert all(detector.could_alarm(windows, 1.001 * p_value) for p_value in material)


@given(st.integers(1, 700))
def test_history_is_small_and_its_windows_are_exact_sums(count):
    history = History()
    for position in range(1, count + 1):
        history = history.with_batch(Observation([[1.0, position]], [], None), str(position))
    assert len(history.buckets) <= 24
    for index, ((batches, total),) in enumerate(history.windows()):
        first = int(history.start_of(index))
        assert (batches, total) == (count - first + 1, sum(range(first, count + 1)))


def test_only_a_change_of_its_own_singles_a_group_out():
    alone, together = Stream(World(groups=5), seed=3), Stream(World(groups=5), seed=3)
    (alarm, *_) = alone.run(World(groups=5, first_group_shift=0.6), 10_000, 2).alarms
    assert "only in group = 0" in alarm.finding and alarm.remedy.action == "single_out"
    for alarm in together.run(World(groups=5, intercept=0.6), 10_000, 2).alarms:
        assert "only in" not in alarm.finding
