"""The ``dagnorm`` program: its commands, and how it reports errors and notices."""

import errno
import io
import os
import re
import sys
import warnings
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from dagnorm import __version__
from dagnorm._common.document import printable
from dagnorm._common.errors import DagnormError, DagnormWarning, needing_torch
from dagnorm._common.wording import naming_flags
from dagnorm.cli.bound import bound
from dagnorm.cli.certify import certify
from dagnorm.cli.demo import demo
from dagnorm.cli.export import export
from dagnorm.cli.fit import fit
from dagnorm.cli.norm import norm
from dagnorm.cli.predict import predict
from dagnorm.cli.prune import prune
from dagnorm.cli.range import output_range
from dagnorm.cli.verify import verify
from dagnorm.io.guard import guarding_files

_TEXT_FLAGS = {"--details", "--layers"}
_NO_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc|failed to map segment")


class _Command(TyperCommand):
    """A command that refuses a flag's second value, and text options where no text is written."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))  # the options, with repeats
        for flag in given:
            if given.count(flag) > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                raise DagnormError(
                    f"{flag.opts[0]} takes one value, and was given twice. Keep one."
                )
        flags = {flag.opts[0] for flag in given}
        if "--json" in flags and "--report" not in flags and (idle := flags & _TEXT_FLAGS):
            raise DagnormError(
                f"{idle.pop()} has no effect with --json, which holds everything. Leave it out."
            )
        return super().parse_args(ctx, args)


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, norm, bound, fit, predict, certify, export, prune, verify):
    app.command(cls=_Command)(command)
app.command("range", cls=_Command)(output_range)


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


def main(arguments: list[str] | None = None) -> None:
    """Run the program. Bad input exits 2 with one message and no traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Windows redirects in a code page without ℓ or λ
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    with warnings.catch_warnings(), naming_flags(), guarding_files():
        warnings.simplefilter("default", DagnormWarning)
        # PyTorch warns about checkpoints that our own reader then reads, or refuses in plain words.
        warnings.filterwarnings("ignore", module=r"torch\.(serialization|storage|_weights_only)")
        warnings.filterwarnings("ignore", module=r"dagnorm\.io\.pickles")
        warnings.showwarning = lambda message, *_, **__: _show("Note", message)
        try:
            try:
                with needing_torch("This command"):
                    app(arguments, prog_name="dagnorm")
            finally:
                _flush()
        except BrokenPipeError:  # the reader, such as head, has seen enough
            sys.exit(1)
        except Exception as error:
            if (message := _explanation(error)) is None:
                raise
            _show("Error", message)
            sys.exit(2)


def _show(kind: str, message: object) -> None:
    with suppress(OSError):
        print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def _flush() -> None:
    """Write what is buffered now, while a failure can still be reported.

    After a failure, standard output goes to the null device, or Python would fail again at exit.
    """
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _explanation(error: BaseException) -> str | None:
    """Return the message for an error that a user can mend, or None for a bug in dagnorm."""
    if _ran_out_of_memory(error):
        return "Memory ran out. Use a smaller input, model or table, or a machine with more."
    if isinstance(error, OSError) and error.filename:
        return f"Cannot use {error.filename}: {error.strerror}. Check the path."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
        return f"Cannot write the output: {error.strerror}. Free some space, or send it elsewhere."
    return str(error) if isinstance(error, DagnormError | OSError) else None


def _ran_out_of_memory(error: BaseException | None) -> bool:
    """Also look at the errors that caused this one, as a reader may have reported damage."""
    while error is not None:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            return True
        if isinstance(error, RuntimeError | ImportError) and _NO_MEMORY.search(str(error)):
            return True
        error = error.__context__
    return False
