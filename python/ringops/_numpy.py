"""Stand-ins for the numpy arrays that rings take although DLPack cannot carry them as they are."""

import sys
from typing import Any


def stand_in(array: Any, only_moves: bool) -> tuple[Any, Any, str | None] | None:
    """Returns the array to pass, the copy behind it if there is one, and the dtype if that is hidden.

    An array in Fortran order is copied, so that its elements meet their counterparts whatever the order
    on other ranks. Records, strings and dates become bytes, for a call that only moves them.
    """
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(array, numpy.ndarray) or array.dtype.hasobject:
        return None
    is_opaque = array.dtype.kind in "VSUMm"
    if (is_opaque and not only_moves) or not (array.flags.f_contiguous or array.flags.c_contiguous):
        return None
    passed, copy = numpy.asarray(array), None
    if not passed.flags.c_contiguous:
        passed = copy = passed.copy(order="C")
        copy.flags.writeable = array.flags.writeable
    if is_opaque:
        return passed[..., None].view(numpy.uint8), copy, str(array.dtype)
    return None if copy is None else (passed, copy, None)


def copy_back(array: Any, copy: Any) -> None:
    sys.modules["numpy"].asarray(array)[...] = copy
