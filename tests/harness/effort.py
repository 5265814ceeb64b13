"""Says how thoroughly the tests search. `make test-fast` sets QUICK_TESTS, and `make test` does not."""

import math
import os

IS_QUICK = bool(os.environ.get("QUICK_TESTS"))
# It shares no factor with the simulation's six kinds of fault, so each kind still gets its turns.
_QUICK_STRIDE = 7


def examples(full_count):
    """Returns how many generated examples a test tries."""
    return math.ceil(full_count / _QUICK_STRIDE) if IS_QUICK else full_count


def some_of(cases):
    """Returns the cases of a sweep that a test tries."""
    return list(cases)[:: _QUICK_STRIDE if IS_QUICK else 1]
