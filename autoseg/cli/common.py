"""What every command shares: messages, signals and exit codes."""

import argparse
import functools
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from types import FrameType
from typing import Any, TextIO

from autoseg.errors import InputError, lacks_host_memory

Arguments = Sequence[str] | None
STOPPED = "Stopped. The same command carries on from here.\n"
STOPPED_CODE = 130


class Parser(argparse.ArgumentParser):
    """Takes a flag only by its whole name. `allow_abbrev` would still let -p mean -pretrained."""

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        # What is left is a number joined to its one-letter flag, as in -d1.
        return super()._get_option_tuples(option_string) if option_string[2:].isdecimal() else []

    def ignore(self, *flags: str, nargs: Any = 0) -> None:
        """Accept flags of nnU-Net's that change no result here, each with `nargs` values."""
        hidden = argparse.SUPPRESS
        self.add_argument(*flags, action=_Ignore, nargs=nargs, default=hidden, help=hidden)


class _Ignore(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        pass


def add_root(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", help="the workspace (default: AUTOSEG_ROOT, else this folder)")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", "-device", help="cpu, cuda, cuda:N or mps (default: the best)")


def command(body: Callable[[Arguments], None]) -> Callable[..., int]:
    """Turn `body(argv)` into an entry point that returns an exit code and shows no traceback."""

    @functools.wraps(body)
    def main(argv: Arguments = None) -> int:
        output = _Output(sys.stdout)
        log, handler = logging.getLogger("autoseg"), logging.StreamHandler(output)
        log.addHandler(handler)
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        # SIGTERM unwinds as Ctrl-C does, so that partial files are removed.
        previous = {stop: signal.getsignal(stop) for stop in (signal.SIGINT, signal.SIGTERM)}
        for stop, earlier in previous.items():
            signal.signal(stop, earlier if earlier == signal.SIG_IGN else _interrupt)
        try:
            with redirect_stdout(output):
                body(argv)
        except InputError as error:
            return _fail(str(error))
        except OSError as error:
            return _fail(
                f"{error.filename or 'A file'}: {error.strerror or error}. Check the path, its "
                "permissions and the free space, then run the same command again."
            )
        except (MemoryError, RuntimeError, ImportError) as error:
            if not lacks_host_memory(error):
                raise
            return _fail(
                f"Out of memory ({str(error) or 'none is left'}). Free some, raise the job's "
                "limit, or use a larger machine."
            )
        except KeyboardInterrupt:
            _Output(sys.stderr).write(STOPPED)
            return STOPPED_CODE
        finally:
            for stop, earlier in previous.items():
                # As a program, all that is left is Python's own shutdown, which may end at once.
                signal.signal(stop, signal.SIG_DFL if argv is None else earlier)
            log.removeHandler(handler)
        return 0

    return main


class _Output:
    """A stream whose reader may leave, as `head` does. The work then goes on in silence."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Within an import, exit at once: libraries lose an exception there, or make it another."""
    modules = (outer.f_globals.get("__name__") for outer, _ in traceback.walk_stack(frame))
    if "importlib._bootstrap" in modules:
        _Output(sys.stderr).write(STOPPED)
        os._exit(STOPPED_CODE)
    raise KeyboardInterrupt


def _fail(message: str) -> int:
    _Output(sys.stderr).write(f"error: {message}\n")
    return 1
