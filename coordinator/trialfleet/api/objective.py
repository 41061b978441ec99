"""A function as a study's evaluator: what stands for it in the run's id, and letting workers call it."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from trialfleet.api.fingerprint import fingerprinted
from trialfleet_core.digests import digest, encode
from trialfleet_workers.evaluators.function import registered_function
from trialfleet_workers.evaluators.function_call import Function
from trialfleet_workers.evaluators.function_processes import FunctionProcesses

log = logging.getLogger("trialfleet")

_SLOW_SECONDS = 5


@dataclass(frozen=True)
class Objective:
    function: Function
    study: str
    version: str | None
    """If the user has given one, it stands for the function, whose code is then not read."""

    @contextmanager
    def registered(self, processes: int | None = None) -> Iterator[str]:
        """Let embedded workers call the function until the block ends, and yield its part of the run's id.

        `processes` is how many calls will run at once, if they are to run in child processes.
        """
        with ExitStack() as stack:
            if self.version is None:
                started = time.monotonic()
                code = stack.enter_context(fingerprinted(self.function))
                if (seconds := time.monotonic() - started) > _SLOW_SECONDS:
                    log.warning('reading the function took %.0f s; Study(version="1") skips that', seconds)
            else:
                code = digest(encode(["version", self.study, self.version]))
            pool = None
            if processes:
                threads = max((os.cpu_count() or 1) // processes, 1)
                pool = stack.enter_context(closing(FunctionProcesses(self.function, threads)))
            with registered_function(code, self.function, pool):
                yield code
