"""What a model's signature and its own attributes say about its input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from calibmon.inputs.columns import Column, InputSchema, Kind
from calibmon.serving.flavours.base import Flavour
from calibmon.serving.flavours.transformers import Transformers

_KINDS: dict[str, Kind] = {
    "string": "text",
    "boolean": "boolean",
    "datetime": "date",
    "binary": "other",
}


def input_schema_of(flavour: Flavour, features: tuple[str, ...]) -> InputSchema:
    takes_images = isinstance(flavour, Transformers) and flavour.takes_images
    dtype = None if flavour.dtype is None else flavour.dtype.name
    takes_text = isinstance(flavour, Transformers) or (dtype or "").startswith(("str", "object"))
    columns = _signature_columns(flavour)
    if features:
        by_name = {column.name: column for column in columns or ()}
        columns = [by_name.get(name, Column(name)) for name in features]
    elif columns is None and flavour.feature_names is not None:
        columns = [Column(name) for name in flavour.feature_names]
    if columns is not None:
        known = dict(_encoder_categories(flavour.raw, [column.name for column in columns]))
        columns = [_with_known(column, known.get(column.name)) for column in columns]
    return InputSchema(
        None if columns is None or (takes_images and not features) else tuple(columns),
        flavour.shape,
        dtype,
        takes_images,
        takes_text and not takes_images and flavour.shape in (None, ()),
    )


def _signature_columns(flavour: Flavour) -> list[Column] | None:
    schema = flavour.schema
    if schema is None or not schema.has_input_names() or len(flavour.tensors) == 1:
        return None
    if flavour.tensors:
        return [Column(tensor.name) for tensor in flavour.tensors]
    columns = []
    for spec in schema.inputs:
        name = getattr(spec.type, "name", None)  # arrays and objects have none
        is_number = name in ("integer", "long", "float", "double")
        kind = "number" if is_number else _KINDS.get(name or "", "unknown")
        dtype = spec.type.to_numpy().name if is_number else None
        # A signature calls a column with gaps optional, but only custom code can do without it.
        columns.append(
            Column(spec.name, kind, dtype, required=spec.required or flavour.raw is not None)
        )
    return columns


def _with_known(column: Column, categories: list[str] | None) -> Column:
    if not categories or column.kind not in ("unknown", "text"):
        return column
    return replace(column, kind="text", categories=tuple(categories))


def _encoder_categories(step: Any, names: list[Any]) -> Iterator[tuple[Any, list[str]]]:
    """The text categories that a scikit-learn pipeline's encoders were fitted on, by column."""
    step = getattr(step, "best_estimator_", step)
    if hasattr(step, "steps"):
        for _, inner in step.steps:
            yield from _encoder_categories(inner, names)
    elif hasattr(step, "transformers_"):
        for _, inner, chosen in step.transformers_:
            if not isinstance(chosen, str | slice) and hasattr(step, "feature_names_in_"):
                given = step.feature_names_in_
                yield from _encoder_categories(
                    inner, [c if isinstance(c, str) else given[c] for c in chosen]
                )
    elif len(getattr(step, "categories_", ())) == len(
        own := getattr(step, "feature_names_in_", names)
    ):
        for name, categories in zip(own, getattr(step, "categories_", ()), strict=True):
            yield name, [category for category in categories if isinstance(category, str)]
