"""Prints in the `--format` that was asked for. With JSON, stdout holds nothing else."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from opwright.diagnostics import Diagnostic
from opwright.diagnostics.render import render_concise, render_full, render_json, wants_colour


def show_diagnostics(diagnostics: Sequence[Diagnostic], options: Namespace) -> None:
    is_check = options.command == "check"
    stream = sys.stdout if is_check else sys.stderr
    if options.format == "json":
        print(render_json(diagnostics))
    elif diagnostics and options.format == "concise":
        print(render_concise(diagnostics), file=stream)
    elif diagnostics:
        colour = wants_colour(stream)
        print(render_full(diagnostics, colour=colour, brief=not is_check), file=stream)


def say(message: str, options: Namespace) -> None:
    print(message, file=sys.stderr if options.format == "json" else sys.stdout)
