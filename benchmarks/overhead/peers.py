"""The peers, each doing nothing as fast as it can on two slots. Each prints the seconds of its loop alone."""

import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from celery import Celery

app = Celery("bare", broker=os.environ.get("PEER_REDIS"), backend=os.environ.get("PEER_REDIS"))


@app.task(name="nothing")
def nothing() -> None:
    return None


def celery(count: int) -> float:
    nothing.delay().get()
    began = time.perf_counter()
    for result in [nothing.delay() for _ in range(count)]:
        result.get()
    return time.perf_counter() - began


def dbos(count: int) -> float:
    from dbos import DBOS

    DBOS(config={"name": "peer", "system_database_url": os.environ["PEER_DATABASE"], "log_level": "ERROR"})
    workflow = DBOS.workflow(name="nothing")(lambda: None)
    DBOS.launch()
    queue = DBOS.register_queue("peer", worker_concurrency=2, polling_interval_sec=0.01)
    queue.enqueue(workflow).get_result(polling_interval_sec=0.01)
    began = time.perf_counter()
    for handle in [queue.enqueue(workflow) for _ in range(count)]:
        handle.get_result(polling_interval_sec=0.01)
    seconds = time.perf_counter() - began
    DBOS.destroy()
    return seconds


def _optimise(trials: int) -> None:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    storage = os.environ["PEER_DATABASE"].replace("postgresql:", "postgresql+psycopg:")
    sampler = optuna.samplers.RandomSampler()
    study = optuna.create_study(study_name="peer", storage=storage, sampler=sampler, load_if_exists=True)
    study.optimize(lambda trial: trial.suggest_int("x", 0, 10**6), n_trials=trials)


def optuna(count: int) -> float:
    _optimise(1)
    with ProcessPoolExecutor(2) as pool:
        began = time.perf_counter()
        list(pool.map(_optimise, [count // 2] * 2))
        return time.perf_counter() - began


def optuna_sqlite(count: int) -> float:
    """Leave `optuna.db` in the present folder, with a search of four ranges by the default sampler."""
    import optuna

    study, began = optuna.create_study(storage="sqlite:///optuna.db"), time.perf_counter()
    study.optimize(lambda trial: sum(trial.suggest_float(name, 0, 1) for name in "abcd"), n_trials=count)
    return time.perf_counter() - began


if __name__ == "__main__":
    peers = {"celery": celery, "dbos": dbos, "optuna": optuna, "optuna-sqlite": optuna_sqlite}
    print(peers[sys.argv[1]](int(sys.argv[2])))
