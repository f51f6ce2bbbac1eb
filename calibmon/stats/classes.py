"""Which class each score column stands for, and which class each label means."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal, InvalidOperation
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from calibmon.errors import CalibmonError, listing, nearest
from calibmon.stats.arrays import Array

Label = bool | int | float | str
Locate = Callable[[int], str]

UNLABELLED = -1
UNKNOWN = -2
MISSING_SPELLINGS = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", r"\n"})
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def by_position(index: int) -> str:
    return f"row {index} (counted from 0)"


def spelling_key(value: object) -> str:
    """Return what is left of a value without its case, spacing and number format."""
    if type(value) is int:  # A model may have thousands of numbered classes.
        return str(value)
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold()
    text = text.removesuffix(".") or text
    try:
        number = Decimal(text.replace(",", "."))
    except InvalidOperation:
        return _TRUTH.get(text, text)
    is_plain = number.is_finite() and abs(number.adjusted()) < 25
    return format(number.normalize(), "f") if is_plain else text


class Spellings:
    """Finds a value among known ones: as written, else by its `spelling_key` if that is unique."""

    def __init__(self, known: Iterable[object]) -> None:
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int | None] = {}
        for index, value in enumerate(known):
            self._exact[str(value)] = index
            key = spelling_key(value)
            self._loose[key] = None if key in self._loose else index

    def find(self, value: object) -> int | None:
        exact = self._exact.get(str(value))
        return exact if exact is not None else self._loose.get(spelling_key(value))


def plain(value: Any) -> Label:
    """A label as a value that JSON can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, Label) else str(value)


def settle_classes(
    columns: int,
    labels: Sequence[Label],
    named: Sequence[Label] | None,
    positive: Label | None,
) -> tuple[tuple[Label, ...], int | None]:
    """The class of each score column and, for two classes, the index of the positive one.

    `labels` are the distinct labels seen. A single column is the score of the second class.
    """
    count = max(columns, 2)
    if named is None:
        classes = _classes_from_labels(count, labels, positive)
        if columns == 1 and positive is not None and Spellings(classes).find(positive) == 0:
            classes = classes[::-1]
    else:
        classes = tuple(map(plain, named))
    if len(classes) != count or len(set(map(str, classes))) != count:
        raise CalibmonError(
            f"The scores stand for {count} classes, but `classes` lists {listing(classes)}. "
            "Name each class once, in the order of the score columns."
        )
    if count > 2 and positive is not None:
        raise CalibmonError(
            f"`positive` applies to two classes, and this model has {count}. Leave it out: "
            "the per-class table measures each class against the rest."
        )
    if positive is None:
        return classes, 1 if count == 2 else None
    index = Spellings(classes).find(positive)
    if index is None:
        raise CalibmonError(
            f"The positive class {positive!r} is not one of the classes {listing(classes)}. "
            "Set `positive` to one of them."
        )
    return classes, index


def classes_in_names(names: Sequence[Label], labels: Sequence[Label]) -> list[Label] | None:
    """The classes, where score columns are named for them: `fraud`, `p_fraud` or `LABEL_1`."""
    if len(names) < 2 or list(names) == list(range(len(names))):
        return None
    texts = [str(name) for name in names]
    prefix, suffix = _shared_words(texts), _shared_words([text[::-1] for text in texts])[::-1]
    bare: list[Label] = [text.removeprefix(prefix).removesuffix(suffix) for text in texts]
    for candidate in (list(names), bare):
        known = Spellings(candidate)
        if not labels or any(known.find(label) is not None for label in labels):
            return candidate
    return None


def _shared_words(texts: list[str]) -> str:
    """The start that all texts share, up to its last separator."""
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return re.sub(r"[^\W_]*$", "", "".join(letters[0] for letters in shared))


def _classes_from_labels(
    count: int, labels: Sequence[Label], positive: Label | None
) -> tuple[Label, ...]:
    """Column numbers if the labels are those, else the labels in scikit-learn's order."""
    seen = {spelling_key(label): label for label in sorted(labels, key=str, reverse=True)}
    if len(seen) > count or positive is not None:
        seen = {key: label for key, label in seen.items() if key not in MISSING_SPELLINGS}
    if positive is not None and len(seen) < 2:
        seen.setdefault(spelling_key(positive), positive)
    if seen.keys() - MISSING_SPELLINGS <= set(map(str, range(count))):
        spelled = [seen.get(str(index), index) for index in range(count)]
        return tuple(
            label.strip() if isinstance(label, str) and label.strip().isalpha() else index
            for index, label in enumerate(spelled)
        )
    if len(seen) == count:
        names = [label.strip() if isinstance(label, str) else label for label in seen.values()]
        numbers = pd.to_numeric(pd.Series(list(seen)), errors="coerce")
        order = np.argsort(numbers if numbers.notna().all() else np.array(list(map(str, names))))
        return tuple(names[index] for index in order)
    if count == 2 and len(seen) == 1 and positive is not None:
        return (f"not {positive}", positive)
    raise CalibmonError(
        f"The scores stand for {count} classes without names, and the labels "
        f"{listing(seen.values())} do not show which is which. "
        "Set `classes` to the class names in the order of the score columns."
    )


def factorize(labels: Any) -> tuple[Array, list[Label]]:
    """Each label's index among the distinct labels (-1 for a missing one), and those labels."""
    codes, distinct = pd.factorize(labels)
    return codes, [plain(label) for label in distinct]


def encode_labels(
    codes: Array,
    distinct: Sequence[Label],
    classes: Sequence[Label],
    *,
    allow_unknown: bool = False,
    locate: Locate = by_position,
) -> Array:
    """Each row's class index, `UNLABELLED` or `UNKNOWN`, from what `factorize` gave."""
    known = Spellings(classes)
    meanings = []
    for code, label in enumerate(distinct):
        index = known.find(label)
        if index is None and spelling_key(label) in MISSING_SPELLINGS:
            index = UNLABELLED
        if index is None and not allow_unknown:
            raise CalibmonError(
                f"The label {label!r} in {locate(int(np.argmax(codes == code)))} is not one of "
                f"the model's classes: {listing(classes)}.{nearest(str(label), map(str, classes))} "
                "Correct it, give the model's classes their names with `classes` or, if it is a "
                "real new class, count such rows as wrong answers with `unknown_labels` set to "
                "'wrong'."
            )
        meanings.append(UNKNOWN if index is None else index)
    return np.array([*meanings, UNLABELLED], dtype=np.int64)[codes]
