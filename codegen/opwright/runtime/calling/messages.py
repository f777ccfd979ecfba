"""Makes an error name the op that was called, and not an op that it calls in turn."""

import re
from typing import Any

from opwright.runtime.calling.python_modules import Function

_OP_NAME = re.compile(r"\w+::\w+(?=[: ,])")
# A subclass may give its arguments a meaning of its own, as those of torch's compiler do.
_PLAIN = (RuntimeError, NotImplementedError, ValueError, IndexError, TypeError, OverflowError)


def raising_as(label: str, function: Function, *, names_any: bool = False) -> Function:
    """With `names_any`, a message that starts with no op's name gets this one too."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            is_ours = type(error) in _PLAIN or type(error).__module__.startswith("opwright.shapes")
            if is_ours and len(error.args) == 1 and isinstance(message := error.args[0], str):
                if inner := _OP_NAME.match(message):
                    error.args = (label + message[inner.end() :],)
                elif names_any:
                    error.args = (f"{label}: {message}",)
            raise

    return call
