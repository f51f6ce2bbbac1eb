"""Summaries of the inputs, their words and their ranking, and what counts as a broken column."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.api.types import is_numeric_dtype
from pytest import approx
from scipy.special import expit

from calibmon.alarms.inputs import InputHistory
from calibmon.causes.changes import compare_inputs
from calibmon.causes.profile import fit_input_profile
from calibmon.inputs.columns import Column
from calibmon.inputs.features import as_in_reference
from calibmon.inputs.formats import tensor_column
from calibmon.stats.predictions import add_up

LEVEL = 0.01 * 0.05 / 365


def bookings(rows, seed):
    random = np.random.default_rng(seed)
    nights = random.poisson(2, rows) + 1
    side = random.choice(["east", "north", "west"], rows)
    return pd.DataFrame(
        {
            "price": (random.lognormal(4, 0.4, rows) * nights).round(2),
            "nights": nights,
            "lead": random.gamma(2, 20, rows).round(1),
            "agent": np.where(random.random(rows) < 0.14, np.nan, random.integers(1, 60, rows)),
            "channel": random.choice(["web", "phone", "desk"], rows, p=[0.7, 0.2, 0.1]),
            "side": side,
            "view": 2.0 * (side == "east") - 2.0 * (side == "west") + random.normal(size=rows),
            "unused": random.normal(size=rows),
        }
    )


def risk(rows):
    log_odds = rows["lead"].fillna(40) / 40 + rows["price"] / 400 - 0.2 * rows["nights"] - 1.5
    log_odds += 0.8 * rows["agent"].isna() + 0.7 * (rows["channel"] == "web")
    p = expit(log_odds + 0.5 * (rows["side"] == "east") + 0.1 * rows["view"]).to_numpy(float)
    return np.column_stack([1 - p, p])


def profile_of(rows, periods=None, predict=risk, scores=None):
    def kind(cells):
        is_tensor = np.ndim(cells.iloc[0])
        return "number" if is_numeric_dtype(cells) else "tensor" if is_tensor else "text"

    columns = as_in_reference(tuple(Column(n, kind(cells)) for n, cells in rows.items()), rows)
    scores = risk(rows) if scores is None else scores
    return fit_input_profile(columns, rows, scores, len(rows), periods, predict)


@pytest.fixture(scope="module")
def profile():
    return profile_of(bookings(4000, seed=0))


def changes(profile, rows):
    return compare_inputs(profile, profile.summarise(rows)).changes


def broken(profile, batches):
    """The broken columns after each batch, each with its sign."""
    history, found = InputHistory(), []
    for rows in batches:
        evidence = compare_inputs(profile, profile.summarise(rows)).evidence
        history = history.after(evidence, "a batch", profile.variation, LEVEL)
        found.append({own.suspect.column: own.suspect.sign for own in history.broken})
    return found


@given(seed=st.integers(1, 10**6), cuts=st.sets(st.integers(1, 299), max_size=4))
def test_summaries_add_up_in_any_order(profile, seed, cuts):
    rows = bookings(300, seed)
    rows.loc[seed % 300, ["price", "channel"]] = np.inf, "fax"
    shuffled, edges = rows.sample(frac=1, random_state=seed), [0, *sorted(cuts), 300]
    parts = [profile.summarise(shuffled[a:b]) for a, b in pairwise(edges)]
    for name, whole in vars(profile.summarise(rows)).items():
        assert getattr(add_up(parts), name) == approx(whole, rel=1e-9, abs=1e-9), name


def test_the_profile_does_not_depend_on_the_order_of_the_rows(profile):
    other = profile_of(bookings(4000, seed=0).sample(frac=1, random_state=1))
    rows = bookings(500, seed=1).assign(lead=lambda own: own["lead"] * 1.5)
    assert changes(other, rows) == changes(profile, rows)


def test_the_words_have_the_shares_that_pandas_finds(profile):
    reference, rows = bookings(4000, seed=0), bookings(2000, seed=1)
    rows = rows.assign(agent=np.nan, price=rows["price"] * 100, channel=rows["channel"].shift(900))
    told = {each.column: each.change for each in changes(profile, rows)}
    before = reference["agent"].isna().mean()
    assert told["agent"] == f"`agent` is empty in 100% of rows, up from {before:.0%}"
    assert told["channel"] == "`channel` is empty in 45% of rows, up from 0%"
    factor = np.exp(np.log(rows["price"]).mean() - np.log(reference["price"]).mean())
    means = [float(f"{own['price'].mean():.3g}") for own in (rows, reference)]
    assert told["price"] == (
        f"`price` is about {float(f'{factor:.2g}'):.0f} times larger than in the reference "
        f"(mean {means[0]:,.0f}, was {means[1]:.0f})"
    )
    assert told["lead"] == "`lead` is distributed as in the reference"


@pytest.mark.parametrize("predict", [risk, None], ids=["asking the model", "from its scores"])
def test_columns_are_ranked_by_what_they_do_to_the_scores(predict):
    profile, rows = profile_of(bookings(4000, seed=0), predict=predict), bookings(4000, seed=1)
    drifted = rows.assign(unused=rows["unused"] + 2, lead=rows["lead"] + 12)
    first, second, *rest = changes(profile, drifted)
    assert (first.column, second.column) == ("lead", "unused") and second.moved > 2 * first.moved
    assert first.effect == approx(np.abs(risk(drifted) - risk(rows))[:, 1].mean(), rel=0.25)
    assert second.effect < 0.01 and {each.kind for each in rest} == {"none"}


CYCLE = {"web": "desk", "desk": "phone", "phone": "web"}
FAULTS = {
    "gone empty": (lambda r: r.assign(agent=np.nan), {"agent": "empty"}),
    "partly empty": (lambda r: r.assign(lead=r["lead"].shift(600)), {"lead": "empty"}),
    "blank": (lambda r: r.assign(channel=" "), {"channel": "empty"}),
    "stuck": (lambda r: r.assign(channel="web"), {"channel": "stuck"}),
    "a default": (lambda r: r.assign(lead=r["lead"].shift(700).fillna(0)), {"lead": "stuck"}),
    "cents": (lambda r: r.assign(price=r["price"] * 100), {"price": "unit"}),
    "weeks": (lambda r: r.assign(lead=r["lead"] / 7), {"lead": "unit"}),
    "renamed": (lambda r: r.replace({"channel": {"phone": "call"}}), {"channel": "unseen"}),
    "recoded": (lambda r: r.replace({"channel": CYCLE}), {"channel": "rearranged"}),
    "swapped": (
        lambda r: r.assign(lead=r["price"], price=r["lead"]),
        {"lead": "swapped", "price": "swapped"},
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_within_two_batches_and_clears_at_once(profile, name):
    fault, expected = FAULTS[name]
    batches = [bookings(2000, seed) for seed in range(1, 5)]
    found = broken(profile, [batches[0], *map(fault, batches[1:3]), batches[3]])
    assert (found[0], found[2], found[3]) == ({}, expected, {})


def test_a_recoding_that_keeps_every_share_shows_in_the_other_columns(profile):
    mirrored = {"side": {"east": "west", "west": "east"}}
    found = broken(profile, [bookings(2000, seed).replace(mirrored) for seed in (1, 2)])
    assert found[-1] == {"side": "unrelated"}


def mixed(rows, seed):
    channel = np.random.default_rng(seed).choice(["web", "phone", "desk"], len(rows))
    return rows.assign(channel=channel)


DRIFTS = {
    "none": lambda rows, _: rows,
    "a shift": lambda rows, _: rows.assign(lead=rows["lead"] + 30),
    "dearer": lambda rows, _: rows.assign(price=rows["price"] * 1.5),
    "a trend": lambda rows, step: rows.assign(price=rows["price"] * 1.04**step),
    "another mix": mixed,
    "a new category": lambda rows, _: rows.assign(
        side=rows["side"].mask(rows.index < 400, "south")
    ),
    "an ignored column": lambda rows, _: rows.assign(unused=np.nan),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_drift_is_not_a_broken_column(profile, name):
    assert not any(broken(profile, [DRIFTS[name](bookings(1000, s), s) for s in range(1, 35)]))


def test_seasons_are_learned_from_the_references_periods():
    def day(number):
        rows, random = bookings(80, seed=number), np.random.default_rng(number)
        is_foggy = random.random(80) < random.choice([0, 0.7], p=[0.6, 0.4])
        return rows.assign(view=np.where(is_foggy, rows["view"], 10), nights=1 + number // 7)

    reference, later = pd.concat(map(day, range(60)), ignore_index=True), range(60, 120)
    dated = profile_of(reference, periods=np.arange(60).repeat(80))
    assert not any(broken(dated, map(day, later)))
    assert any(broken(profile_of(reference), map(day, later)))
    assert broken(dated, [day(61).assign(nights=None)] * 2)[-1] == {"nights": "empty"}


def test_a_value_that_came_and_went_must_last_longer_the_next_time(profile):
    stuck = [seed in (7, 10) or seed > 11 for seed in range(20)]
    batches = (bookings(1000, seed) for seed in range(1, 21))
    found = broken(
        profile,
        (
            b.assign(lead=b["lead"][0] if at < 12 else 3.5) if on else b
            for at, (b, on) in enumerate(zip(batches, stuck, strict=True))
        ),
    )
    # Two batches of about eighteen were stuck, and seven in a row are rarer than the level allows.
    assert (2 / 19) ** 7 < LEVEL < (2 / 18) ** 6
    assert [at for at, columns in enumerate(found) if columns] == [7, 18, 19]


def test_a_number_that_fills_whole_days_of_an_undated_reference_may_do_so_again():
    def day(number, is_still):
        rows = bookings(60, seed=number)
        return rows.assign(lead=77.5) if is_still else rows

    profile = profile_of(pd.concat([day(n, n % 5 == 0) for n in range(60)], ignore_index=True))
    assert not any(broken(profile, [day(n, n in (70, 71, 72)) for n in range(60, 80)]))
    found = broken(profile, [day(n, n >= 70) for n in range(60, 80)])
    assert found[-1] == {"lead": "stuck"}


def test_a_calendar_column_is_known_by_its_name():
    def renamed(rows):
        return rows.rename(columns={"nights": "arrivalWeekNumber", "agent": "hours_per_week"})

    rows = bookings(2000, seed=0)
    profile = profile_of(renamed(rows), predict=None, scores=risk(rows))
    batch = renamed(bookings(2000, seed=1).assign(nights=30, agent=30))
    assert broken(profile, [batch, batch])[-1] == {"hours_per_week": "stuck"}


def test_tensors_and_texts_have_a_few_summaries(random):
    def rows(scale=1.0, cut=None):
        pixels = scale * random.random((400, 3, 16, 16)) * random.uniform(0.5, 1, (400, 1, 1, 1))
        notes = [f"{at} {'word ' * random.integers(3, 30)}"[:cut] for at in range(400)]
        return pd.DataFrame({"image": tensor_column(pixels), "note": notes})

    profile = profile_of(rows(), predict=None, scores=random.dirichlet([1, 1], 400))
    assert {each.kind for each in changes(profile, rows())} == {"none"}
    assert broken(profile, [rows(scale=255)] * 2)[-1] == {"image": "unit"}
    assert broken(profile, [rows(scale=0)] * 2)[-1] == {"image": "stuck"}
    assert broken(profile, [rows(cut=0)] * 2)[-1] == {"note": "empty"}
    told = {each.column: each.change for each in changes(profile, rows(scale=255, cut=30))}
    assert told["image"].startswith("the range of `image` is about 2")
    assert told["note"].startswith("the length of `note` ")


def test_a_stored_summary_gives_no_value_away(profile):
    rows = bookings(40, seed=1).assign(lead=[123456.0] + [0.0] * 39)
    assert 123456 in profile.summarise(rows).sums
    stored = profile.summarise(rows).for_storage()
    assert not any(np.isin(own, [123456, *rows["price"]]).any() for own in vars(stored).values())
    assert profile.summarise(rows[:3]).for_storage() is None
