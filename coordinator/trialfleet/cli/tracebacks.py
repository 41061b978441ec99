"""Keeping tracebacks out of the output when the process runs out of file descriptors.

That can happen in any thread and any library, and it is no bug, so a traceback tells the user nothing.
"""

import logging
import math
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trialfleet.cli.terminal import Exit, say
from trialfleet.fleet.open_files import explanation

_REPEAT_SECONDS = 60


@contextmanager
def open_files_explained() -> Iterator[None]:
    new_record, thread_hook, cleanup_hook = (
        logging.getLogRecordFactory(),
        threading.excepthook,
        sys.unraisablehook,
    )

    logged_at = -math.inf

    def record_without_traceback(*args: Any, **kwargs: Any) -> logging.LogRecord:
        nonlocal logged_at
        record = new_record(*args, **kwargs)
        if record.exc_info and (why := explanation(record.exc_info[1])):
            record.msg, record.args, record.exc_info = why, (), None
            if record.created - logged_at < _REPEAT_SECONDS:
                record.levelno = logging.NOTSET - 1  # below the level of every handler, so it is not shown
            else:
                logged_at = record.created
        return record

    def on_thread_error(failure: threading.ExceptHookArgs) -> None:
        """Other threads might wait for this one for ever. Exiting is safe, as it is after any crash."""
        if why := explanation(failure.exc_value):
            say(f"error: {why}")
            os._exit(Exit.FAILED)
        thread_hook(failure)

    def on_cleanup_error(failure: "sys.UnraisableHookArgs") -> None:
        if not explanation(failure.exc_value):
            cleanup_hook(failure)

    # Celery reports an error in its own handling of a task as a warning that holds the traceback.
    warnings.filterwarnings("ignore", "(?s)Exception raised outside body.*Too many open files")
    logging.setLogRecordFactory(record_without_traceback)
    threading.excepthook, sys.unraisablehook = on_thread_error, on_cleanup_error
    try:
        yield
    finally:
        logging.setLogRecordFactory(new_record)
        threading.excepthook, sys.unraisablehook = thread_hook, cleanup_hook
