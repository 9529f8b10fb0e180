"""The `ebmjax` command. A command imports JAX only once it runs, so that help is quick."""

import gc
import os
import sys
from typing import Annotated

import typer

from ..errors import InputError, PeerError, collected_warnings, printable
from ..keywords import spelling_keywords
from ..version import __version__
from .cache import enable_cache
from .commands import contacts, demo, efficiency, fit, latent, sample, score, sweep, verify
from .flags import FlagSpelling
from .interrupts import insistent_interrupts

app = typer.Typer(
    help="Fit discrete energy-based models, with sandwich standard errors.\n\n"
    "Exit codes: 0 done, 2 bad input or usage, 3 no trustworthy optimum, 4 another process was lost.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("fit")(fit.run)
app.command("sample")(sample.run)
app.command("score")(score.run)
app.command("efficiency")(efficiency.run)
app.command("sweep")(sweep.run)
app.command("verify")(verify.run)
app.command("contacts")(contacts.run)
app.add_typer(latent.app, name="latent")
app.command("demo")(demo.run)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"ebmjax {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    """The entry point of the process. It sets up the streams, the cache and Ctrl-C, and runs the command."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    # Importing and tracing make many objects that live to the end. Searching them for cycles costs a tenth of a run.
    gc.set_threshold(100_000)
    try:
        with insistent_interrupts():
            if sys.argv[1:] and not {"-h", "--help", "--version"} & set(sys.argv):
                enable_cache()
            run(sys.argv[1:])
    finally:
        gc.freeze()  # This spares the search for cycles at exit too.


def run(arguments: list[str]) -> None:
    """Run a command, and exit with its code."""
    try:
        with spelling_keywords(FlagSpelling(app, arguments)), collected_warnings():  # The notes repeat the warnings.
            app(arguments, prog_name="ebmjax")
    except InputError as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        sys.exit(2)
    except PeerError as error:
        print(f"Error: {printable(error)}", file=sys.stderr, flush=True)
        os._exit(4)  # An ordinary exit would wait for the lost process.
    except MemoryError:
        print("Error: out of memory. Use fewer columns, or for a long table --stream.", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(f"Error: cannot write the output: {error.strerror}.", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Otherwise Python would try to write again as it exits.
        sys.exit(2)
