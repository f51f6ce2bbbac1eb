"""The search for segments, and the cutting of numbers into ranges."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.special import expit

import calibmon
from calibmon.causes.segments import Outcomes, find_segments
from calibmon.stats.ranges import in_ranges, round_edges


def search(rows, seed, rule=None, shift=0.0, everywhere=0.0, copies=1):
    """Rows whose outcomes are off by `shift` where `rule` holds, and what is found in them."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(18, 80, rows),
            "net income": np.where(random.random(rows) < 0.06, np.nan, random.gamma(4, 500, rows)),
            "agent": random.integers(1, 31, rows),
            "city": random.choice(["Oslo", "L'Aquila", "Lima", "Pune"], rows),
            "noise": random.normal(size=rows),
        }
    )
    log_odds = (frame["age"].to_numpy() - 55) / 20 + random.normal(0, 0.7, rows)
    planted = frame.eval(rule).to_numpy() if rule else 0
    frame["y"] = random.random(rows) < expit(log_odds + everywhere + shift * planted)
    frame = frame.assign(log_odds=log_odds, key=np.arange(rows, dtype=np.uint64))
    frame = frame.loc[frame.index.repeat(copies)].reset_index(drop=True)
    return frame, found_in(frame)


def found_in(frame, weights=None):
    weights = np.ones(len(frame)) if weights is None else weights
    log_odds, happened, keys = (frame[name].to_numpy() for name in ("log_odds", "y", "key"))
    return find_segments(frame.iloc[:, :5], Outcomes(log_odds, happened, weights, keys), 0).segments


@pytest.mark.parametrize(
    "rule",
    [
        "agent in (7, 21)",
        "`net income`.isna()",
        'city == "L\'Aquila" and age >= 65',
        "city == 'Lima' and noise < 0 and 30 <= age < 60",
    ],
)
def test_a_planted_segment_is_found_with_figures_that_pandas_confirms(rule):
    frame, (first, *_) = search(20_000, seed=1, rule=rule, shift=-1.0, everywhere=0.2)
    planted, rows = frame.eval(rule), frame.query(first.rule)
    assert planted[rows.index].sum() / (planted | frame.index.isin(rows.index)).sum() > 0.7
    assert len(first.columns) <= 3 and all(name in first.rule for name in first.columns)
    predicted = expit(rows["log_odds"])
    assert (first.rows, first.predicted, first.observed, first.excess) == approx(
        (len(rows), predicted.mean(), rows["y"].mean(), (rows["y"] - predicted).sum())
    )
    whole = sm.GLM(rows["y"], np.ones(len(rows)), sm.families.Binomial(), offset=rows["log_odds"])
    fitted, half = whole.fit(), (first.shift_high - first.shift_low) / 2
    assert first.shift == approx(fitted.params.iloc[0], abs=1.5 * half)
    assert half == approx(1.96 * fitted.bse.iloc[0] * (len(rows) / first.held_out_rows) ** 0.5, 0.2)


@pytest.mark.parametrize("how", [{}, {"everywhere": 0.8}, {"copies": 6}], ids=str)
def test_false_finds_are_rare(how):
    # At the promised 3.5%, more than three in 20 would happen once in 200 times.
    assert sum(bool(search(600, seed, **how)[1]) for seed in range(20)) <= 3


def test_neither_the_order_of_the_rows_nor_the_unit_of_the_weights_matters():
    frame, found = search(4000, seed=2, rule="agent <= 5", shift=1.5)
    other = found_in(frame.sample(frac=1, random_state=0), np.full(len(frame), 50.0))
    assert [each.rule for each in other] == [each.rule for each in found] != []
    assert (other[0].p_value, other[0].excess) == approx((found[0].p_value, 50 * found[0].excess))


@given(st.integers(0, 10**6), st.floats(-1e6, 1e6), st.floats(1e-4, 1e6))
def test_ranges_are_about_equal_and_hold_what_their_names_say(seed, centre, scale):
    values = centre + scale * np.random.default_rng(seed).lognormal(size=400)
    names = pd.Series(in_ranges(values, round_edges(*np.unique(values, return_counts=True), 5)))
    assert names.nunique() == 5 and names.value_counts(normalize=True).between(0.09, 0.31).all()
    for name, value in zip(names, values, strict=True):
        low, _, high = name.removesuffix(" or more").partition("under ")
        assert float(low.removesuffix(" to ") or "-inf") <= value < float(high or "inf")


def test_assess_cuts_only_a_slice_of_many_measured_numbers(random):
    many = random.integers(18, 90, 600)
    slices = {"age": np.where(many > 85, np.nan, many), "shop_id": many, "floor": many % 7}
    table = calibmon.assess(many % 2, probabilities=random.random(600), slices=slices, resamples=0)
    groups = table.slices["slice"].value_counts().to_dict()
    assert groups == {"shop_id": len(set(many)), "floor": 7, "age": 6}
