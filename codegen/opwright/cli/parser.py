"""The commands, and their flags."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from opwright import __version__
from opwright.formula.dtypes import DEVICES


def _mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*", text):
        raise ArgumentTypeError("write the size of each mesh dim, as in 2x4")
    return tuple(map(int, re.split("[x,]", text)))


def _positive(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d*", text):
        raise ArgumentTypeError("write a whole number above 0")
    return int(text)


def _add_project(command: ArgumentParser) -> ArgumentParser:
    add = command.add_argument
    add("directory", metavar="DIR", nargs="?", default=".", help="the project")
    add("--specs", metavar="PATH", help="the spec folder (default: DIR/specs)")
    add("--out", metavar="PATH", help="the folder that gets the package (default: DIR/generated)")
    add("--package", metavar="NAME", help="the package and torch.ops namespace")
    add(
        "--allow-missing",
        action="store_true",
        help="only warn of a missing kernel, rule or cross-reference",
    )
    add("--format", choices=("full", "concise", "json"), default="full", help="of problems")
    return command


def _add_device(command: ArgumentParser) -> None:
    command.add_argument("--device", choices=DEVICES, default="cpu", help="(default: cpu)")


def _add_explain(command: ArgumentParser) -> None:
    add = command.add_argument
    add("op", metavar="OP")
    _add_project(command)
    add("--mesh", type=_mesh, metavar="2x4", help="also show a call on this mesh")
    add(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an attribute, or a tensor such as x=8x6:S0,P; repeat it for the items of a list",
    )
    add("--itemsize", type=_positive, default=4, metavar="BYTES", help="(default: 4)")
    add("--cluster", metavar="FILE", help="also show the time on the cluster in this file")


def _add_measure(command: ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="FILE", nargs="?", type=Path, default="cluster.toml", help="to write")
    add("--ranks", type=_positive, default=2, help="to start, if not under torchrun (default: 2)")
    add("--largest", type=_positive, default=2**26, metavar="BYTES", help="(default: 64 MB)")
    _add_device(command)


def _parser() -> ArgumentParser:
    parser = ArgumentParser("opwright", description="PyTorch operators from YAML.")
    parser.add_argument("--version", action="version", version=f"opwright {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    _add_project(command("check", "report every problem in the specs"))
    _add_project(command("generate", "write the package")).add_argument(
        "--check", action="store_true", help="write nothing; show a diff and fail if it is stale"
    )
    _add_device(_add_project(command("build", "compile ahead of first use")))
    _add_explain(command("explain", "show an op's schema, kernels, backward and sharding"))
    _add_measure(command("measure", "time collectives, and describe this cluster in a file"))
    return parser


def parse(arguments: Sequence[str] | None) -> Namespace:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command == "explain" and (options.arg or options.cluster) and not options.mesh:
        parser.error("--arg and --cluster need --mesh")
    return options
