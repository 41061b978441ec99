"""The limit on open files: raising it for a process's slots, and explaining it when it is reached."""

import errno
import os
import resource
from contextlib import ExitStack, suppress

from trialfleet_core.errors import TrialfleetError

_MINIMUM_FREE = 16
"""With fewer descriptors than this, libraries fail in ways that do not show the cause."""
_WANTED, _WANTED_PER_SLOT = 64, 8


def make_room(slots: int = 0) -> None:
    """Raise the soft limit if it is too low for this many slots, and refuse to start with almost no room."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED + _WANTED_PER_SLOT * slots
    if 0 <= soft < wanted:  # an infinite limit may be negative
        with suppress(ValueError, OSError):  # the kernel may have a lower maximum than the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))
    try:
        with ExitStack() as opened:
            for _ in range(_MINIMUM_FREE):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        raise TrialfleetError(explanation(error) or str(error)) from None


def explanation(error: BaseException | None) -> str | None:
    """What to tell the user if this error, or one that led to it, came from running out of descriptors.

    The text is searched, because the dynamic loader and many libraries pass on no error number.
    """
    while error is not None:
        # Our own messages may quote a program that ran out, which says nothing about this process.
        text = "" if isinstance(error, TrialfleetError) else str(error)
        if os.strerror(errno.ENFILE) in text:
            return "this machine has too many open files; close some programs, or raise its fs.file-max"
        if os.strerror(errno.EMFILE) in text:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            return (
                f"too many open files: this process may have only {limit}; "
                "raise the limit with `ulimit -n` (LimitNOFILE under systemd), or run fewer tasks at once"
            )
        error = error.__context__
    return None
