"""The `opwright` command. It exits with 0 if all is well, 1 for problems and 2 for wrong usage."""

import io
import sys
from collections.abc import Sequence

from opwright.cli import commands as commands  # it declares them
from opwright.cli.output import show_diagnostics
from opwright.cli.parser import PARSER
from opwright.errors import OpwrightError, SpecError


def main(arguments: Sequence[str] | None = None) -> int:
    options = PARSER.parse_args(arguments)
    options.words = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # specs may hold any character
    try:
        return options.run(options) or 0
    except SpecError as error:
        show_diagnostics(error.diagnostics, options)
        if options.command in ("generate", "build") and options.format == "full":
            print("no files were written", file=sys.stderr)
    except OpwrightError as error:
        print(f"error: {error}", file=sys.stderr)
    except OSError as error:
        reason = f"cannot use {error.filename}: {error.strerror}" if error.filename else error
        print(f"error: {reason}", file=sys.stderr)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        print("error: this needs PyTorch; run `pip install torch`", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1
