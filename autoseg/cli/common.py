"""What every command shares: messages, signals and exit codes."""

import argparse
import functools
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence

from autoseg.errors import InputError

Arguments = Sequence[str] | None


def add_root(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--root", help="the workspace (default: AUTOSEG_ROOT, else this folder)")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", "-device", help="cpu, cuda, cuda:N or mps (default: the best)")


def command(body: Callable[[Arguments], None]) -> Callable[..., int]:
    """Turn `body(argv)` into an entry point that returns an exit code and shows no traceback."""

    @functools.wraps(body)
    def main(argv: Arguments = None) -> int:
        log, handler = logging.getLogger("autoseg"), logging.StreamHandler(sys.stdout)
        log.addHandler(handler)
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        # SIGTERM unwinds as Ctrl-C does, so that partial files are removed.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            body(argv)
        except InputError as error:
            return _fail(str(error))
        except OSError as error:
            return _fail(
                f"{error.filename or 'A file'}: {error.strerror or error}. Check the path, its "
                "permissions and the free space, then run the same command again."
            )
        except MemoryError as error:
            return _fail(f"Out of memory. {error} Free some memory or use a larger machine.")
        except KeyboardInterrupt:
            print("Stopped. The same command carries on from here.", file=sys.stderr)
            return 130
        finally:
            signal.signal(signal.SIGTERM, previous)
            log.removeHandler(handler)
        return 0

    return main


def _fail(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
