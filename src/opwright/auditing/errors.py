"""Tells an error that was raised on purpose from a mistake in the code that raised it."""

import dis
from types import TracebackType

from opwright.auditing import messages

_LIBRARIES = ("torch", "functorch", "triton", "numpy", "opwright")
_OF_THE_LANGUAGE = (NameError, AttributeError, LookupError, TypeError, ValueError, ArithmeticError)


def is_deliberate(error: BaseException) -> bool:
    """Whether it says that something is not supported, or comes from the caller's `raise`,
    `assert` or `torch._check`."""
    if isinstance(error, NotImplementedError) or messages.NOT_SUPPORTED.search(str(error)):
        return True
    place = _origin(error)
    if place is None or place.tb_frame.f_code.co_code[place.tb_lasti] != dis.opmap["RAISE_VARARGS"]:
        return False
    return _is_callers(place) or place.tb_frame.f_code.co_name == "_check_with"


def is_accident(error: BaseException) -> bool:
    """Whether a line of the caller's Python failed that was not written to raise an error."""
    place = _origin(error)
    return is_typo(error) or bool(place and _is_callers(place) and not is_deliberate(error))


def is_typo(error: BaseException) -> bool:
    """Whether it is an accident of a kind that PyTorch's own limits never cause, such as a wrong
    name, a wrong number of arguments, or shapes that do not fit."""
    if messages.WRONG_ARGUMENTS.search(str(error)) or messages.WRONG_RESULTS.search(str(error)):
        return True
    place = _origin(error)
    is_slip = isinstance(error, _OF_THE_LANGUAGE) or messages.WRONG_SHAPE.search(str(error))
    return bool(is_slip and place and _is_callers(place) and not is_deliberate(error))


def _origin(error: BaseException) -> TracebackType | None:
    place = error.__traceback__
    while place and place.tb_next:
        place = place.tb_next
    return place


def _is_callers(place: TracebackType) -> bool:
    return place.tb_frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
