"""How a command declares its flags, and the flags that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any

from opwright import __version__
from opwright.compiler.ir.dtypes import DEVICES
from opwright.project.settings import Settings

#: What `add_argument` takes.
Flag = tuple[str, dict[str, Any]]
#: It returns the exit status, or None if all is well.
Command = Callable[[Namespace], int | None]

PARSER = ArgumentParser("opwright", description="PyTorch operators from YAML.")
PARSER.add_argument("--version", action="version", version=f"opwright {__version__}")
PARSER.set_defaults(format="full")
_COMMANDS = PARSER.add_subparsers(dest="command", required=True, metavar="COMMAND")


def command(name: str, summary: str, *flags: Flag) -> Callable[[Command], Command]:
    def register(run: Command) -> Command:
        parser = _COMMANDS.add_parser(name, help=summary, description=summary)
        parser.set_defaults(run=run)
        for spelling, options in flags:
            parser.add_argument(spelling, **options)
        return run

    return register


def flag(name: str, text: str | None = None, **options: Any) -> Flag:
    return name, {"help": text, **options}


def switch(name: str, text: str) -> Flag:
    return flag(name, text, action="store_true")


def defaulted(name: str, default: object, text: str = "", **options: Any) -> Flag:
    """Return a flag whose help shows its default."""
    return flag(name, f"{text} (default: %(default)s)".strip(), default=default, **options)


def selection(*kinds: str) -> list[Flag]:
    text = "only these, with commas between them"
    return [flag(f"--{kind}", text, type=_words, action="extend", default=[]) for kind in kinds]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise ArgumentTypeError("write the size of each mesh dim, as in 2x4")
    return tuple(map(int, re.split("[x,]", text)))


def positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ArgumentTypeError("write a whole number above 0")
    return int(text)


DEVICE = defaulted("--device", "cpu", choices=DEVICES)
DIRECTORY = flag("directory", "the project", metavar="DIR", nargs="?", default=".")
PROJECT = (
    DIRECTORY,
    flag("--specs", f"the spec folder (default: DIR/{Settings().specs})", metavar="PATH"),
    flag(
        "--out", f"the folder that gets the package (default: DIR/{Settings().out})", metavar="PATH"
    ),
    flag("--package", "the package, and by default its torch.ops namespace", metavar="NAME"),
    switch("--allow-missing", "only warn of a missing kernel, rule or cross-reference"),
    flag("--format", "of problems", choices=("full", "concise", "json"), default="full"),
)
