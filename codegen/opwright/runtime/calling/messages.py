"""Makes an error name the op that was called, and not an op that it calls in turn."""

import re
from typing import Any

from opwright.runtime.calling.python_modules import Function

_OP_NAME = re.compile(r"\w+::\w+(?=[: ,])")
# A subclass may give its arguments a meaning of its own, as those of torch's compiler do.
_PLAIN = (RuntimeError, NotImplementedError, ValueError, IndexError, TypeError, OverflowError)


def _renamed(message: str, label: str, names_any: bool) -> str:
    if inner := _OP_NAME.match(message):
        return label + message[inner.end() :]
    return f"{label}: {message}" if names_any else message


def raising_as(label: str, function: Function, *, names_any: bool = False) -> Function:
    """With `names_any`, a message that starts with no op's name gets this one too."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            is_ours = type(error) in _PLAIN or type(error).__module__.startswith("opwright.shapes")
            if is_ours and len(error.args) == 1 and isinstance(message := error.args[0], str):
                error.args = (_renamed(message, label, names_any),)
            raise

    return call
