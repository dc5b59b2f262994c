"""The ``dagnorm`` program: its commands, and how it reports errors and notices."""

import sys
import warnings
from typing import Annotated

import typer

from dagnorm import __version__
from dagnorm.cli.bound import bound
from dagnorm.cli.certify import certify
from dagnorm.cli.demo import demo
from dagnorm.cli.fit import fit
from dagnorm.cli.norm import norm
from dagnorm.cli.predict import predict
from dagnorm.cli.prune import prune
from dagnorm.document import printable
from dagnorm.errors import DagnormError, DagnormWarning

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, norm, bound, fit, predict, certify, prune):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"dagnorm {__version__}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Measure, train and certify feed-forward neural networks through their path norm."""


def _show_notice(message: Warning | str, *_details: object, **_more: object) -> None:
    print(f"Note: {printable(str(message))}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    """Run the program. Bad input exits 2 with one message and no traceback."""
    with warnings.catch_warnings():
        warnings.simplefilter("default", DagnormWarning)
        warnings.showwarning = _show_notice
        try:
            app(arguments, prog_name="dagnorm")
        except DagnormError as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            sys.exit(2)
