"""What a model's signature and its own attributes say about its input."""

from dataclasses import replace

from calibmon.inputs.columns import CATEGORY, Column, InputSchema, Kind
from calibmon.inputs.table import name_key
from calibmon.serving.column_records import ColumnRecord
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
    takes_text = takes_text or _takes_a_list_of_texts(flavour)
    columns = _signature_columns(flavour)
    if features:
        by_name = {column.name: column for column in columns or ()}
        columns = [by_name.get(name, Column(name)) for name in features]
    elif columns is None and flavour.feature_names is not None:
        columns = [Column(name) for name in flavour.feature_names]
    records = {
        name_key(name): _with_record(Column(name), record)
        for name, record in flavour.column_records.items()
    }
    if columns is not None:
        columns = [
            column.with_categories_of(records.get(name_key(column.name))) for column in columns
        ]
    return InputSchema(
        None if columns is None or (takes_images and not features) else tuple(columns),
        flavour.shape,
        dtype,
        takes_images,
        takes_text and not takes_images and flavour.shape in (None, ()),
        recorded=records,
    )


def _takes_a_list_of_texts(flavour: Flavour) -> bool:
    schema = flavour.schema
    if schema is None or schema.has_input_names() or flavour.tensors:
        return False
    return [getattr(spec.type, "name", None) for spec in schema.inputs] == ["string"]


def _signature_columns(flavour: Flavour) -> list[Column] | None:
    schema = flavour.schema
    if schema is None or len(flavour.tensors) == 1:
        return None
    if flavour.tensors:
        return [Column(tensor.name) for tensor in flavour.tensors]
    if schema.has_input_names():
        specs = [(spec.name, spec.type, spec.required) for spec in schema.inputs]
    elif fields := getattr(schema.inputs[0].type, "properties", None):  # a list of pydantic objects
        specs = [(own.name, own.dtype, own.required) for own in fields]
    else:
        return None
    columns = []
    for column, own_type, required in specs:
        name = getattr(own_type, "name", None)  # arrays and objects have none
        is_number = name in ("integer", "long", "float", "double")
        kind = "number" if is_number else _KINDS.get(name or "", "unknown")
        dtype = own_type.to_numpy().name if is_number else None
        # A signature calls a column with gaps optional, but only custom code can do without it.
        columns.append(Column(column, kind, dtype, required=required or flavour.raw is not None))
    return columns


def _with_record(column: Column, record: ColumnRecord) -> Column:
    if record.categories is None:
        return replace(column, dtype=CATEGORY)
    texts = tuple(category for category in record.categories if isinstance(category, str))
    return replace(column, kind="text", categories=texts) if texts else column
