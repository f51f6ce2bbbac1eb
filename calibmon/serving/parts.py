"""The objects inside a model: a search's best estimator, a pipeline's steps, a pyfunc's fields."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

_MOST_ITEMS = 64  # A longer list holds trees or data.
_MOST_LEVELS = 10
_MODEL_METHODS = ("predict", "transform", "fit")


def library_name(part: Any) -> str:
    return type(part).__module__.partition(".")[0]


def _children(part: Any) -> dict[Any, Any]:
    if type(part) in (list, tuple, dict):
        pairs = part.items() if isinstance(part, dict) else enumerate(part)
        return dict(pairs) if len(part) <= _MOST_ITEMS else {}
    is_model = any(hasattr(type(part), name) for name in _MODEL_METHODS)
    # CalibratedClassifierCV holds its estimators in objects that have only this method.
    is_model = is_model or hasattr(type(part), "predict_proba")
    return dict(getattr(part, "__dict__", {})) if is_model else {}


def parts_in(model: Any, levels: int = _MOST_LEVELS) -> Iterator[Any]:
    """Yield the model and all that it holds, the outer before the inner."""
    yield model
    for child in _children(model).values() if levels else ():
        yield from parts_in(child, levels - 1)


def with_parts_changed(model: Any, change: Callable[[Any], Any], levels: int = _MOST_LEVELS) -> Any:
    """Return a model with `change` applied to each part. It shares the parts that stay."""
    if (changed := change(model)) is not model or not levels:
        return changed
    before = _children(model)
    after = {key: with_parts_changed(child, change, levels - 1) for key, child in before.items()}
    if all(after[key] is child for key, child in before.items()):
        return model
    if type(model) in (list, tuple, dict):
        return after if isinstance(model, dict) else type(model)(after.values())
    changed = copy.copy(model)
    vars(changed).update(after)
    return changed


def has_steps_beyond(model: Any, libraries: tuple[str, ...]) -> bool:
    """Say whether a step is the user's own function, or comes from another library."""
    steps = (p for p in parts_in(model) if hasattr(type(p), "fit") or hasattr(type(p), "predict"))
    return any(library_name(step) not in libraries or hasattr(step, "func") for step in steps)


def first_step(model: Any) -> Any:
    """Return the part that is given the rows."""
    while (inner := _wrapped(model, 0)) is not None:
        model = inner
    return model


def last_steps(model: Any) -> Iterator[Any]:
    """Yield the model, and each part that gives it its answer."""
    while model is not None:
        yield model
        model = _wrapped(model, -1)


def _wrapped(model: Any, step: int) -> Any:
    own = getattr(model, "__dict__", {})
    if "steps" in own:
        return [part for _, part in model.steps if part not in (None, "passthrough")][step]
    if "calibrated_classifiers_" in own:
        return model.calibrated_classifiers_[0].estimator
    names = ("best_estimator_", "estimator_", "estimator")
    # An ensemble's `estimator` is only a template for its members.
    return None if "estimators_" in own else next((own[n] for n in names if n in own), None)
