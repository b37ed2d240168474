"""The command line: exit code 0 when done, 1 when a run failed, 2 when nothing was started."""

import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version

from vlmtune.cli import commands
from vlmtune.cli.flags import refuse_unknown, with_underscores
from vlmtune.cli.parser import build_parser
from vlmtune.console import console, output, say
from vlmtune.engine.parallel.launch import PeerFailed, started_ranks
from vlmtune.finding_text import findings_text
from vlmtune.findings import InputError, RunError
from vlmtune.streams import safe_streams

# These commands have done their work whether or not their last words can be printed.
RESULT_IS_A_FOLDER = {"train", "demo", "merge", "export"}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["doctor"]:
        from vlmtune.diagnosis import command

        return command.main(arguments[1:])
    # Importing torch and transformers would set off nine full collections, each slower than the last.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may hold what the locale cannot write
        sys.stdout.reconfigure(errors="backslashreplace")
    with safe_streams() as stdout:
        code = _exit_code(arguments)
        stdout.flush()
        # A reader such as `head` has seen enough. Any other failure has lost what was asked for.
        lost = [error for error in stdout.errors.values() if not isinstance(error, BrokenPipeError)]
        if lost and not RESULT_IS_A_FOLDER & set(arguments[:1]):
            say(f"Standard output could not be written: {lost[0].strerror}.", "red")
            return code or 1
        return code


def _exit_code(arguments: list[str]) -> int:
    try:
        with _only_the_lead_speaks():
            return _run(arguments)
    except PeerFailed as echo:
        return echo.code
    except InputError as error:
        console.print(findings_text(error.findings))
        if any(finding.row and finding.severity == "error" for finding in error.findings):
            say("Nothing was started. Correct those rows, or go on without them: --on_bad_row skip")
        return 2
    except RunError as error:
        say(str(error), "red")
        return 1
    except KeyboardInterrupt:
        say("Interrupted.")
        return 1


@contextmanager
def _only_the_lead_speaks() -> Iterator[None]:
    """Until this ends, so that any rank can report its own failure."""
    console.quiet = output.quiet = bool(started_ranks() and int(os.environ["RANK"]))
    try:
        yield
    finally:
        console.quiet = output.quiet = False


def _run(arguments: list[str]) -> int:
    parser = build_parser()
    # Older launchers put the rank before the command.
    arguments = [each for each in with_underscores(arguments) if not each.startswith("--local_rank=")]
    parsed, leftovers = parser.parse_known_args(arguments)
    refuse_unknown(leftovers, [name for name in vars(parsed) if ":" not in name])
    if parsed.version:
        print(version("vlmtune"))
        return 0
    if not parsed.command:
        parser.print_help()
        return 2
    return getattr(commands, "evaluate" if parsed.command == "eval" else parsed.command)(parsed)
