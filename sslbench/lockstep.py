"""Steps that succeed on every process or fail on every process, so that none is left waiting."""

from collections.abc import Callable
from typing import TypeVar, cast

from sslbench import distributed
from sslbench.errors import RunError, UsageError

T = TypeVar("T")


def on_all(step: Callable[[], T]) -> T:
    """Run ``step`` on every process. If it fails on any, all raise the first error."""
    if distributed.world_size() == 1:
        return step()
    value, error, report = None, None, None
    try:
        value = step()
    except Exception as caught:
        error = caught
        # Not every exception can be pickled, so its kind and message travel instead.
        report = (type(error) if isinstance(error, UsageError) else RunError, describe(error))
    for rank, failure in enumerate(distributed.gather_objects(report)):
        if failure is not None:
            raise error if error and rank == distributed.rank() else failure[0](failure[1])
    return cast(T, value)


def on_first(step: Callable[[], T]) -> T:
    """Run ``step`` on the first process, and give its value or its error to all."""
    value = on_all(lambda: step() if distributed.rank() == 0 else None)
    return cast(T, distributed.gather_objects(value)[0])


def first_then_others(step: Callable[[], T]) -> T:
    """Run ``step`` on every process, once the first has done its downloading and hashing."""
    is_first = distributed.rank() == 0
    value = on_all(lambda: step() if is_first else None)
    return cast(T, on_all(lambda: value if is_first else step()))


def describe(error: Exception) -> str:
    """An error's message, after its type unless it was written for users."""
    is_ours = isinstance(error, UsageError | RunError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
