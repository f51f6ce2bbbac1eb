"""Going through several deliveries, of which some may be bad."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from calibmon.errors import CalibmonError, TrackingUnavailable
from calibmon.inputs.sources import naming
from calibmon.results import BatchResult
from calibmon.store.failures import failures_explained


def results_or_errors(
    deliveries: Iterable[Any], watch: Callable[[Any], Iterable[BatchResult]]
) -> Iterator[BatchResult | CalibmonError]:
    """Give a bad delivery's error and go on. A store that is away ends the pass."""
    for data in deliveries:
        try:
            with failures_explained():
                yield from watch(data)
        except TrackingUnavailable:
            raise
        except CalibmonError as error:
            yield naming(data, error)
