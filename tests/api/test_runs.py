import asyncio
import io
import json
import math
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import trialfleet
from support.desk import Process
from support.servers import wait_for
from trialfleet import BadInput, Study

KEYS = {
    "name": "small",
    "options": {"grid": {"x": range(8), "y": np.arange(6)}},
    "metrics": {"score": "max"},
    "design": {"sample": 4, "batch": 2, "rounds": 2},
    "forecaster": {"kind": "random"},
    "evaluator": {"kind": "table", "file": Path("table.csv")},
}


def study(**keys):
    return Study(**KEYS | keys)


def python(desk, text):
    desk.write("script.py", text)
    desk.processes.append(process := Process([sys.executable, "script.py"], desk.folder, desk.env, "script"))
    return process


def test_a_study_in_code_its_file_and_the_command_line_give_one_run(here, tmp_path):
    printed = here.run()
    built = trialfleet.run(study(), ledger=tmp_path / "built.db")
    assert (built.id, built.state, built.reason) == (printed["run"], "finished", None)
    assert (built.best, built.verdict) == (printed["best"], printed["verdict"])
    assert built.result_digest == printed["result_digest"]
    assert trialfleet.run(Study.load("study.toml")).summary() == printed
    exported = pl.read_csv(io.StringIO(here.call("export", built.id).out))
    assert built.frame().equals(exported) and built.frame().schema["x"] == pl.Int64


def test_a_run_keeps_its_files_and_ledger_when_the_program_changes_folder(here, tmp_path):
    here.study()
    del os.environ["TRIALFLEET_LEDGER"]
    loaded = Study.load("study.toml")
    os.chdir(tmp_path)
    run = trialfleet.submit(loaded)
    os.chdir(here.folder)
    assert run.state == "queued" and (tmp_path / ".trialfleet/ledger.db").exists()


def test_a_submitted_run_can_be_reopened_waited_for_cancelled_and_resumed(here):
    here.study()
    run = trialfleet.submit(study())
    assert (run.state, run.best, run.verdict, run.result_digest, len(run.frame())) == (
        "queued",
        None,
        None,
        None,
        0,
    )
    with pytest.raises(TimeoutError, match="no coordinator has taken it"):
        run.wait(0)
    assert trialfleet.open_run("small").cancel().state == "cancelled"
    assert run.wait().reason == "cancelled on request"
    assert run.resume().state == "queued"
    here.start("coordinator")
    assert run.wait().state == "finished" and len(run.frame()) == 16


def test_a_fleet_does_the_work_when_a_broker_is_set(here, redis_server):
    here.study()
    here.set(broker=redis_server.url)
    worker = here.worker(slots=1)
    run = trialfleet.run(study(), broker=redis_server.url)
    with here.history(run.id) as history:
        assert run.state == "finished"
        assert all(f"-{worker.pid}@" in attempt.host for attempt in history.attempts)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"desing": {}}, 'no key "desing"; did you mean "design"'),
        ({"design": {"rounds": -1}}, r"\[design\] rounds is -1"),
        ({"options": {"grid": {"x": [1, math.nan]}}}, r"\[options\] grid.x has nan"),
        ({"options": {"grid": {"x": {1, 2}}}}, r"\[options\] grid.x has \{1, 2\}"),
        ({"options": {"grid": {"x": range(10**30)}}}, "lists more than 1,000,000 values"),
        ({"options": {"grid": {1: [1]}}}, "keys must be strings"),
        ({"forecaster": len}, "a function can only be the evaluator"),
        ({"allocator": json.loads('{"a":' * 40 + "1" + "}" * 40)}, "nested at most 32 deep"),
    ],
)
def test_a_wrong_key_is_refused_by_name(keys, message):
    with pytest.raises(BadInput, match=message):
        study(**keys)


def test_wrong_arguments_record_nothing(here):
    with pytest.raises(BadInput, match="is not a study"):
        trialfleet.run("study.toml")
    with pytest.raises(BadInput, match="workers is 0"):
        trialfleet.run(study(), workers=0)
    with pytest.raises(BadInput, match=r"table\.csv: no such file"):
        trialfleet.run(study())
    with pytest.raises(BadInput, match="there is no ledger"):
        trialfleet.open_run("small")


def test_it_runs_in_threads_side_by_side_and_inside_an_event_loop(here):
    here.study()

    async def notebook():
        return trialfleet.run(study(seed=3))

    with ThreadPoolExecutor(2) as threads:
        runs = list(threads.map(trialfleet.run, [study(seed=1), study(seed=2)]))
    assert [run.state for run in (*runs, asyncio.run(notebook()))] == ["finished"] * 3


def test_importing_the_package_loads_no_heavy_library():
    text = "import sys, trialfleet; trialfleet.BadInput; print(*sys.modules, *dir(trialfleet))"
    names = subprocess.run(
        [sys.executable, "-c", text], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "open_run" in names and not {"numpy", "celery", "sqlalchemy", "pydantic"} & set(names)


def test_the_host_keeps_its_logging_celery_signals_and_blas_threads_and_ctrl_c_pauses(desk):
    script = python(
        desk,
        """
        import logging, os, signal, sys, time, warnings
        import celery, numpy, threadpoolctl

        logging.basicConfig(level=logging.ERROR)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threadpoolctl.threadpool_limits(2, "blas")
        app = celery.Celery("host", broker="memory://")
        app.set_default()
        app.finalize()

        def host():
            root, numbers = logging.getLogger(), list(signal.Signals)
            return {
                "logging": (root.level, root.handlers[:], logging.getLoggerClass(), warnings.showwarning),
                "streams": (sys.stdout, sys.stderr, sys.excepthook),
                "celery": (celery.current_app._get_current_object(), celery._state.default_app),
                "its settings": (app.conf.broker_url, app.conf.accept_content, sorted(app.tasks)),
                "signals": [signal.getsignal(number) for number in numbers],
                "blas": threadpoolctl.threadpool_info()[0]["num_threads"],
                "variables": dict(os.environ),
            }

        before = host()
        import trialfleet

        calls = []
        def objective(x):
            calls.append(x)
            if len(calls) == 6:
                open("sixth", "w").close()
                while "stopping" not in (trialfleet.open_run("host").summary()["waiting"] or ""):
                    time.sleep(0.02)
            return x

        study = trialfleet.Study(
            name="host", options={"grid": {"x": range(50)}}, metrics={"score": "max"}, evaluator=objective,
            design={"sample": 4, "batch": 2, "rounds": 2}, forecaster={"kind": "random"},
        )
        try:
            trialfleet.run(study)
        except KeyboardInterrupt:
            print(trialfleet.open_run("host").state, trialfleet.open_run("host").reason)
        print(trialfleet.run(study).state, len(calls))
        print([key for key, value in host().items() if value != before[key]])
        """,
    )
    wait_for(lambda: (desk.folder / "sixth").exists() or script.popen.poll() is not None, "the sixth call")
    script.signal(signal.SIGINT)
    done = script.finish()
    assert done.out.splitlines() == [
        "paused interrupted; run the study again to continue",
        "finished 16",
        "[]",
    ]
    assert done.err == ""


def test_the_blas_that_gp_loads_late_has_one_thread_too(desk):
    script = """
        import threadpoolctl, trialfleet

        def objective(x):
            libraries = threadpoolctl.threadpool_info()
            print(*{one["num_threads"] for one in libraries if one["user_api"] == "blas"})
            return x

        design = {"kind": "async", "evaluations": 3, "sample": 0}
        options = {"grid": {"x": {"min": 0.0, "max": 1.0}}}
        study = {"name": "late", "options": options, "metrics": {"score": "max"}, "design": design}
        trialfleet.run(trialfleet.Study(**study, evaluator=objective))
    """
    assert python(desk, script).finish().out.split() == ["1"] * 3


def test_runs_that_overlap_leave_the_blas_threads_as_they_were(here):
    from threadpoolctl import threadpool_info, threadpool_limits

    def blas():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    forecast = {name: threading.Event() for name in ("first", "second")}
    first_ended = threading.Event()

    def run(name, until):
        calls = []

        def objective(x, y):
            calls.append(x)
            if len(calls) > 4:
                forecast[name].set()
                until.wait()
            return x

        return trialfleet.run(study(name=name, evaluator=objective))

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as threads:
        before = blas()
        first = threads.submit(run, "first", forecast["second"])
        first.add_done_callback(lambda _: (forecast["first"].set(), first_ended.set()))
        forecast["first"].wait()
        second = threads.submit(run, "second", first_ended)
        second.add_done_callback(lambda _: forecast["second"].set())
        assert first.result().state == second.result().state == "finished"
        assert blas() == before
