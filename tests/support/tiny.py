"""A library that compiles in an instant."""

import ctypes

from opwright.jit.precompiled import kernel_library
from opwright.jit.recipes import Recipe


def recipe(value="1", flags=()):
    files = {
        "main.cpp": '#include "value.h"\nextern "C" int answer() { return VALUE; }\n',
        "value.h": f"#define VALUE {value}\n",
    }
    return Recipe("tiny", "a tiny library", files, ("main.cpp",), flags)


def answer(*arguments):
    return ctypes.CDLL(str(kernel_library(recipe(*arguments)))).answer()
