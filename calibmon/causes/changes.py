"""Each input's change is put in words, and ranked by how far it moves the model's scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtrc

from calibmon.alarms.alarm import Alarm
from calibmon.alarms.inputs import SIGNS, InputEvidence, Sign, Suspect
from calibmon.causes.aspects import Aspect
from calibmon.causes.profile import InputProfile
from calibmon.causes.signs import Shares, Signs
from calibmon.causes.summary import LEAST_ROWS, InputSummary, inner_bins
from calibmon.inputs.table import Name
from calibmon.stats.arrays import Array, ratio

_MOST_LISTED, _MOST_DRAWN, _MOST_BLAMED = 100, 4, 3
_SIGNIFICANCE = 0.01  # for all of a batch's columns together
_LEAST_MOVED = 0.02  # the share of rows that must change bin
# These are shares of the distance between two rows' scores.
_LEAST_BROKEN_EFFECT, _LEAST_HARMFUL_EFFECT, _LEAST_BLAMED_EFFECT = 0.001, 0.01, 0.05


@dataclass(frozen=True)
class InputChange:
    column: Name
    change: str  # in a sentence
    kind: str  # a sign of a broken feed, "drift" or "none"
    effect: float  # how far the change moves a row's predicted probabilities, on average
    moved: float  # the share of rows that would have to change bin to match the reference
    broken: bool = False  # an `input` alarm names it


@dataclass(frozen=True)
class BeforeAfter:
    """Holds what the picture of one change shows."""

    column: Name
    title: str
    bins: tuple[str, ...]
    before: tuple[float, ...]
    after: tuple[float, ...]


@dataclass(frozen=True)
class InputComparison:
    changes: tuple[InputChange, ...] = ()  # one a column, the largest effect first
    pictures: tuple[BeforeAfter, ...] = ()
    evidence: InputEvidence | None = None

    def given(self, alarms: Sequence[Alarm]) -> "InputComparison":
        """Mark the columns that an alarm calls broken, and put them first."""
        broken = [name for alarm in alarms if alarm.kind == "input" for name in alarm.columns]

        def rank(each: InputChange | BeforeAfter) -> int:
            return [*broken, str(each.column)].index(str(each.column))

        changes = [replace(each, broken=str(each.column) in broken) for each in self.changes]
        ranked = tuple(sorted(changes, key=rank)), tuple(sorted(self.pictures, key=rank))
        return InputComparison(*ranked, self.evidence)


def compare_inputs(profile: InputProfile | None, summary: InputSummary | None) -> InputComparison:
    if profile is None or summary is None or summary.rows < LEAST_ROWS:
        return InputComparison()
    return _Comparer(profile, summary).comparison()


class _Comparer:
    def __init__(self, profile: InputProfile, summary: InputSummary) -> None:
        self._profile, self._aspects, self._summary = profile, profile.aspects, summary
        self._signs = Signs(profile.aspects, profile.coding, summary, profile.summary)
        self._shown = self._signs.shown()
        self._levels = self._signs.levels()
        noise = np.sqrt(1 / summary.rows + 1 / profile.summary.rows)
        self._shown &= np.abs(self._levels) >= 4 * noise

    def comparison(self) -> InputComparison:
        profile, changes = self._profile, list(map(self._change, range(len(self._aspects))))
        ranked = sorted(range(len(changes)), key=lambda i: (-changes[i].effect, -changes[i].moved))
        by_column: dict[Name, int] = {}
        # Of a tensor's aspects, one that looks broken speaks for it.
        for at in sorted(ranked, key=lambda at: changes[at].kind not in SIGNS):
            by_column.setdefault(changes[at].column, at)
        listed = [at for at in ranked if by_column[changes[at].column] == at][:_MOST_LISTED]

        def name(at: int) -> str:
            return str(changes[at].column)

        suspects = [
            self._suspect(at, sign, changes[at])
            for at in listed
            if self._matters(changes[at], at, _LEAST_BROKEN_EFFECT)
            for sign in self._signs_of(at)
        ]
        blamed = [at for at in listed if self._matters(changes[at], at, _LEAST_BLAMED_EFFECT)]
        drawn = list(dict.fromkeys([*(each.aspect for each in suspects), *blamed]))
        unseen, empty = self._signs.unseen, self._signs.empty
        novel = unseen.now - unseen.before + empty.now - empty.before
        strange = sorted(
            (at for at in listed if novel[at] >= _LEAST_MOVED), key=lambda i: -novel[i]
        )
        evidence = InputEvidence(
            self._summary.rows,
            profile.summary.rows,
            tuple(self._levels.round(3).ravel().tolist()),
            tuple(suspects),
            tuple(map(name, blamed[:_MOST_BLAMED])),
            tuple(dict.fromkeys(map(name, [*strange, *blamed])))[:_MOST_BLAMED],
        )
        return InputComparison(
            tuple(changes[at] for at in listed),
            tuple(self._picture(at, changes[at]) for at in drawn[:_MOST_DRAWN]),
            evidence,
        )

    def _matters(self, change: InputChange, at: int, least: float) -> bool:
        """A mean or a length says little of what a model sees, so any large change may matter."""
        if not self._aspects[at].is_whole_column:
            return change.kind in SIGNS or (change.kind == "drift" and change.moved >= 0.2)
        return change.effect >= least * self._profile.spread > 0

    def _signs_of(self, at: int) -> list[Sign]:
        return [sign for sign, is_shown in zip(SIGNS, self._shown[at], strict=True) if is_shown]

    def _suspect(self, at: int, sign: Sign, change: InputChange) -> Suspect:
        is_harmful = self._matters(change, at, _LEAST_HARMFUL_EFFECT)
        suspect = Suspect(at, sign, 0, str(change.column), self._words(at, sign), is_harmful)
        if sign != "stuck":
            return suspect
        # A column that is constant at a new value each time is not stuck.
        marker, share = int(self._signs.stuck_buckets[at]), float(self._signs.spell_shares[at])
        return replace(suspect, marker=marker, known_share=round(share, 4))

    def _shares(self, at: int) -> tuple[Array, Array]:
        bins = self._aspects[at].bins
        now, before = (s.counts[at, :bins] / s.rows for s in (self._summary, self._profile.summary))
        return now, before

    def _change(self, at: int) -> InputChange:
        aspect, (now, before) = self._aspects[at], self._shares(at)
        distances, moved = self._profile.influences[at], float(np.abs(now - before).sum() / 2)
        gained, lost = np.maximum(now - before, 0), np.maximum(before - now, 0)
        # The rows that left some bins are taken to have gone to those that grew.
        effect = float(lost @ distances @ gained / moved) if moved else 0.0
        if signs := self._signs_of(at):
            if {"swapped", "rearranged", "unrelated"}.intersection(signs):
                # Every row may have another value, even where the shares are as they were.
                effect = float(before @ distances @ now)
            elif self._signs.stuck.now[at] > 0.98:
                effect = max(effect, float(before @ distances @ now))
            return InputChange(aspect.column, self._words(at, signs[0]), signs[0], effect, moved)
        if moved < _LEAST_MOVED or self._p_value(now, before) > _SIGNIFICANCE / len(self._aspects):
            words = f"{aspect.subject} is distributed as in the reference"
            return InputChange(aspect.column, words, "none", 0.0, moved)
        return InputChange(aspect.column, self._drift_words(at), "drift", effect, moved)

    def _p_value(self, now: Array, before: Array) -> float:
        """Return that of Pearson's test that two samples have one distribution."""
        sizes = self._summary.rows, self._profile.summary.rows
        pooled = np.average([now, before], axis=0, weights=sizes)
        statistic = ratio((now - before) ** 2, pooled).sum() / (1 / sizes[0] + 1 / sizes[1])
        return float(chdtrc(max((pooled > 0).sum() - 1, 1), statistic))

    def _words(self, at: int, sign: Sign) -> str:
        aspect, signs = self._aspects[at], self._signs
        match sign:
            case "empty":
                return f"`{aspect.column}` is empty {_in_rows(signs.empty, at)}"
            case "swapped":
                other = self._aspects[signs.partners[at]].subject
                return f"{aspect.subject} looks like the reference's {other}, and the reverse"
            case "stuck":
                return self._stuck_words(at)
            case "unit":
                factor = float(np.exp(abs(signs.log_factor[at])))
                size = "larger" if signs.log_factor[at] > 0 else "smaller"
                return (
                    f"{aspect.subject} is about {_figure(factor, 2)} times {size} than in the "
                    f"reference{self._means(at)}"
                )
            case "unseen":
                what = "a category" if aspect.is_category else "a value"
                state = f"has {what} that the reference lacks"
                if not (aspect.is_category or aspect.known):
                    state = "is outside the reference's range"
                return f"{aspect.subject} {state} {_in_rows(signs.unseen, at)}{self._means(at)}"
            case "rearranged":
                return f"{self._largest_move(at)}, as if its values had been recoded"
        return f"{aspect.subject} no longer goes with the other columns as in the reference"

    def _stuck_words(self, at: int) -> str:
        aspect, (now, before) = self._aspects[at], self._shares(at)
        stuck, empty = self._signs.stuck, self._signs.empty
        share = Shares(stuck.now * (1 - empty.now), stuck.before * (1 - empty.before))
        own = int((np.sqrt(now) - np.sqrt(before))[:-1].argmax())
        is_named = own < len(aspect.named) or (aspect.levels and before[own] > 0)
        if is_named and not self._signs.unseen.now[at] > share.now[at] / 2:
            return self._bin_words(at, own)
        sides = (self._summary, self._profile.summary)
        zeros = [(s.repeats[at].sum() - s.sums[at, 0]) / s.rows for s in sides]
        if not aspect.is_category and self._signs.stuck_buckets[at] == 0 < zeros[0]:
            return f"{aspect.subject} is 0 {_in_rows(Shares(*np.array(zeros)[:, None]), 0)}"
        return f"{aspect.subject} has one and the same value in {_percent(share.now[at])} of rows"

    def _drift_words(self, at: int) -> str:
        aspect, (now, before) = self._aspects[at], self._shares(at)
        gap = np.abs(now - before)
        if aspect.is_category or len(aspect.levels) in (1, 2) or gap[-1] >= gap.sum() / 4:
            return self._largest_move(at)
        # The largest gap between the two cumulative distributions.
        surplus = np.cumsum(now - before)[:-1]
        inner = inner_bins(aspect)
        edge = int(np.abs(surplus[inner.start - 1 : inner.stop]).argmax()) + inner.start - 1
        side = slice(0, edge + 1) if surplus[edge] > 0 else slice(edge + 1, -1)
        if edge in (inner.start - 1, inner.stop - 1):
            state = f"{'below' if side.start == 0 else 'above'} the reference's range"
            if (side.start == 0) != (edge < inner.start):
                return self._largest_move(at)
        else:
            limit = aspect.levels[edge + 1 - inner.start] if aspect.levels else aspect.edges[edge]
            state = f"under {limit:.7g}" if side.start == 0 else f"{limit:.7g} or more"
        shares = Shares(now[side].sum(keepdims=True), before[side].sum(keepdims=True))
        return f"{aspect.subject} is {state} {_in_rows(shares, 0)}{self._means(at)}"

    def _largest_move(self, at: int) -> str:
        now, before = self._shares(at)
        return self._bin_words(at, int((np.abs(now - before) + 1e-9 * (now > before)).argmax()))

    def _bin_words(self, at: int, own: int) -> str:
        aspect = self._aspects[at]
        return (
            f"{aspect.subject} is {_state(aspect, own)} {_in_rows(Shares(*self._shares(at)), own)}"
        )

    def _means(self, at: int) -> str:
        sides = (self._summary, self._profile.summary)
        if min(side.sums[at, 0] for side in sides) < LEAST_ROWS:
            return ""
        now, before = (_figure(s.sums[at, 1] / s.repeats[at].sum(), 3) for s in sides)
        return f" (mean {now}, was {before})"

    def _picture(self, at: int, change: InputChange) -> BeforeAfter:
        now, before = self._shares(at)
        used = np.flatnonzero(now + before)
        names = self._aspects[at].bin_names()
        return BeforeAfter(
            change.column,
            change.change,
            tuple(names[own] for own in used),
            tuple(before[used].tolist()),
            tuple(now[used].tolist()),
        )


def _state(aspect: Aspect, own: int) -> str:
    name = aspect.bin_names()[own]
    if own < len(aspect.named):
        return repr(name)
    if name.endswith(("above)", "below)")):
        return f"{name.strip('()')} the reference's range"
    return {"(rare)": "a rare category", "(unseen)": "an unseen category"}.get(
        name, name.strip("()")
    )


def _in_rows(shares: Shares, at: int) -> str:
    now, before = shares.now[at], shares.before[at]
    direction = "up" if now > before else "down"
    return f"in {_percent(now)} of rows, {direction} from {_percent(before)}"


def _percent(share: float) -> str:
    """Keep a decimal where rounding would make it all or none."""
    is_near_end = 1e-9 < min(share, 1 - share) < 0.01
    return f"{min(max(share, 0.001), 0.999):.1%}" if is_near_end else f"{abs(share):.0%}"


def _figure(value: float, digits: int) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:,.0f}" if 100 <= abs(rounded) < 1e15 else f"{rounded:.{digits}g}"
