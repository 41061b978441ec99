"""What an install weighs, dependency by dependency, and how soon a command answers."""

from importlib.metadata import distribution
from pathlib import Path
from statistics import median

from benchmarks.overhead.rig import Rig, show, table_study, timed
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def _required(name: str, extras: set[str]) -> list[Requirement]:
    listed = map(Requirement, distribution(name).requires or ())
    return [r for r in listed if not r.marker or any(r.marker.evaluate({"extra": e}) for e in {"", *extras})]


def _packages(requirements: list[Requirement]) -> set[str]:
    """These and all that they need."""
    found = {str(canonicalize_name(one.name)) for one in requirements}
    return found.union(*(_packages(_required(one.name, one.extras)) for one in requirements))


def _megabytes(packages: set[str]) -> int:
    files = (Path(str(file.locate())) for name in packages for file in distribution(name).files or ())
    return round(sum(file.stat().st_size for file in files if file.suffix != ".pyc") / 10**6)


def install(_: Rig) -> None:
    """A dependency's row counts what would go if it alone were dropped."""
    direct = _required("trialfleet", set())
    plain = _packages(direct)
    own = {one.name: plain - _packages([other for other in direct if other is not one]) for one in direct}
    own["all of a plain install"] = plain
    for extra in ("mcp", "telemetry"):
        own[f"the extra {extra}"] = _packages(_required("trialfleet", {extra})) - plain
    rows = [(name, len(packages), _megabytes(packages)) for name, packages in own.items() if packages]
    show(
        "Dependencies, without bytecode", ["dependency", "packages", "MB"], sorted(rows, key=lambda r: -r[2])
    )


def start(rig: Rig) -> None:
    """The ledger has one finished run. The peer only imports the libraries that `status` cannot avoid."""
    with rig.desk(broker=False) as desk:
        desk.call("run", table_study(desk, [8, 6]))
        desk.write("libraries.py", "import typer, sqlalchemy\nfrom pydantic import BaseModel")
        commands = {
            "importing Typer, Pydantic and SQLAlchemy": lambda: timed(desk, module="libraries"),
            "`--help`": lambda: timed(desk, "--help"),
            "`status`": lambda: timed(desk, "status"),
            "`status`, with a broker": lambda: timed(desk, "status", "--broker", rig.redis.url),
            "`status RUN`": lambda: timed(desk, "status", "small"),
        }
        rounds = [[command() for command in commands.values()] for _ in range(5)]
    rows = [
        [name, f"{median(one.cpu for one in costs):.2f}", f"{median(one.seconds for one in costs):.2f}"]
        for name, costs in zip(commands, zip(*rounds, strict=True), strict=True)
    ]
    show("Starting a command", ["command", "CPU seconds", "seconds"], rows)
