"""Columns in the types that a model was trained on, however a file or a request spelled them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd


def category_text(value: Any) -> str:
    """Return what a category has in common with its spelling in a text file."""
    is_whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_whole else value)


def as_categories(values: pd.Series, known: Sequence[Any]) -> pd.Categorical:
    """Return values as `known` categories, whatever their type. Any other becomes missing."""
    codes = {category_text(category): code for code, category in enumerate(known)}
    for truth in (False, True):
        if str(truth) in codes:  # A column of truth values that has gaps holds numbers.
            codes.setdefault(str(int(truth)), codes[str(truth)])
    positions, distinct = pd.factorize(values)
    found = [codes.get(category_text(value), -1) for value in distinct]
    return pd.Categorical.from_codes(np.array([*found, -1])[positions], pd.Index(known))


def in_reference_order(values: pd.Series, spelled: Sequence[str]) -> pd.Categorical:
    """Do the same for categories that are known only as text, and keep the values' own type."""
    own = {category_text(value): value for value in values.dropna().unique()}
    is_numeric = pd.api.types.is_numeric_dtype(without_categories(values))
    absent = (
        pd.to_numeric(pd.Series(spelled), errors="coerce") if is_numeric else pd.Series(spelled)
    )
    known = [own.get(*pair) for pair in zip(spelled, absent, strict=True)]
    return as_categories(values, list(spelled) if pd.isna(known).any() else known)


def without_categories(values: pd.Series) -> pd.Series:
    is_categorical = isinstance(values.dtype, pd.CategoricalDtype)
    return values.astype(object).infer_objects() if is_categorical else values


def as_truths(values: pd.Series, gap: Any) -> pd.Series:
    """Return True, False and `gap` as objects, which is how pandas holds such a column."""
    return (
        values.astype(object)
        .map(bool, na_action="ignore")
        .astype(object)
        .where(values.notna(), gap)
    )


def without_zones(data: pd.DataFrame) -> pd.DataFrame:
    """Return the frame with its times in UTC and without a zone, as MLflow's signatures want."""
    zoned = [name for name, kind in data.dtypes.items() if isinstance(kind, pd.DatetimeTZDtype)]
    return with_columns(data, {name: data[name].dt.tz_convert(None) for name in zoned})


def with_columns(data: pd.DataFrame, changed: dict[Any, Any]) -> pd.DataFrame:
    """Do what `DataFrame.assign` does, also for names that are not text."""
    data = data.copy() if changed else data
    for name, values in changed.items():
        data[name] = values
    return data


def columns_named(data: pd.DataFrame, names: Sequence[str]) -> list[Any] | None:
    """Find the columns that a model calls `names`. LightGBM writes a space as an underscore."""
    by_name = {str(column).replace(" ", "_"): column for column in data.columns}
    by_name |= {str(column): column for column in data.columns}
    return [by_name[name] for name in names] if set(names) <= by_name.keys() else None


def as_in_signature(data: pd.DataFrame, schema: Any) -> pd.DataFrame:
    """Return the rows in the types that MLflow's check of a signature of columns accepts."""
    truths = [spec.name for spec in schema.inputs if getattr(spec.type, "name", "") == "boolean"]
    changed = {name: without_categories(data[name]) for name in data.select_dtypes("category")}
    changed |= {n: as_truths(data[n], None) for n in truths if n in data and data[n].hasnans}
    return without_zones(with_columns(data, changed))
