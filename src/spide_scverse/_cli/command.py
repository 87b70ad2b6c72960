"""The entry point: each warning and each error is one line."""

import signal
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from typing import NoReturn

COMMANDS = {
    "run": "Analyse an h5ad file or a SpatialData store, and write the stored analysis, the tables and the report.",
    "report": "Write the report of a stored analysis.",
}


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {_one_line(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A Windows pipe cannot encode the σ of the help.
    with suppress(AttributeError):
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # A scheduler that ends the job then clears the unfinished files too.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)
            _dispatch(arguments)
    except KeyboardInterrupt:
        _say("error", "Interrupted.")
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, before)


def _dispatch(arguments: Sequence[str]) -> None:
    parser = Parser("spide", description="Find genes that change with the cell types around them.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"spide_scverse {version('spide_scverse')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text)
    # The rest needs torch, which takes seconds to load.
    name = parser.parse_args(arguments[:1]).command
    import matplotlib

    from spide_scverse._cli import actions
    from spide_scverse._cli.options import as_options

    matplotlib.use("agg")
    parser = Parser(f"spide {name}", "%(prog)s input --out OUT [options]", COMMANDS[name], allow_abbrev=False)
    describe, do = actions.COMMANDS[name]
    describe(parser)
    parser.add_argument("--traceback", action="store_true", help="Show where in the code an error arose.")
    asked = vars(parser.parse_args(arguments[1:]))
    try:
        do(asked)
    except Exception as error:
        if asked["traceback"]:
            raise
        message = str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
        _say("error", as_options(message, {action.dest for action in parser._actions}))
        sys.exit(1)


def _say(kind: str, message: object) -> None:
    print(f"spide: {kind}: {_one_line(message)}", file=sys.stderr)


def _one_line(message: object) -> str:
    return " ".join(str(message).splitlines())
