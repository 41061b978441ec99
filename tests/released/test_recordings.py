"""Every run that a release recorded opens whole, verifies, continues, and pays for nothing twice."""

import json
import struct
import sys
import zipfile

import numpy as np
import pytest
import sqlalchemy as sa

from released.recordings import RECORDINGS, assert_kept
from support.repos import git


def named(*studies):
    return [recording for recording in RECORDINGS if recording.partition("/")[2] in studies]


def assert_verifies(desk, record, head):
    assert "Not derived again" not in desk.call("verify", record, "--head", head, "--recompute").out


def assert_whole(run, stage):
    expected = run.expected[stage]
    assert_kept(run.state(), {key: expected[key] for key in ("summary", "evaluations")}, stage)


def assert_finished_as_released(run):
    paused, finished, found = run.expected["paused"], run.expected["finished"], run.state()
    assert [one["run"] for one in run.desk.call("status", "--json").json["runs"]] == [run.id]
    assert_verifies(run.desk, run.id, paused["summary"]["head"])
    summary = {key: value for key, value in finished["summary"].items() if key != "head"}
    if run.name == "gp":
        # A fitted model's picks may differ between processors, so the last round's are not compared.
        earlier = [line for line in finished["evaluations"] if line["round"] < 5]
        assert_kept(found["evaluations"][: len(earlier)], earlier)
        assert_kept(found["summary"], {key: summary[key] for key in ("state", "evaluations", "spent")})
        assert len(set(run.starts()) - set(paused["starts"])) == len(run.starts()) == len(finished["starts"])
        assert_forecasts_as_released(run)
    else:
        assert_kept(found, {"summary": summary, "evaluations": finished["evaluations"]})
        assert (run.starts(), run.requests()) == (finished["starts"], finished["requests"])


def assert_forecasts_as_released(run):
    """Equal task keys show that the same options were drawn. The fit only has to be close."""
    run.desk.call("export", run.id, "--bundle", "-o", "continued.zip")
    found = forecasts(run.desk.folder / "continued.zip")
    released = forecasts(run.path / "finished-bundle.zip")
    assert found.keys() == released.keys() and len(released) == 5
    for key, quantiles in released.items():
        np.testing.assert_allclose(found[key], quantiles, atol=1e-3 * np.ptp(quantiles))


def forecasts(bundle):
    """The quantiles of each forecast of one metric, by its task's key, in the format of docs/audit.md."""
    found = {}
    with zipfile.ZipFile(bundle) as members:
        for result in map(json.loads, members.read("results.jsonl").splitlines()):
            if digest := json.loads(result["body"]).get("blobs", {}).get("forecast"):
                options, _, centre, scale = struct.unpack_from(
                    "<IIdd", data := members.read(f"payloads/{digest}")
                )
                found[result["key"]] = centre + 2 * scale * np.frombuffer(
                    data, "<f4", offset=24 + 4 * options
                )
    return found


def is_found_again(run):
    """A function has another fingerprint, and so another run, in another minor version of Python."""
    return run.name != "function" or run.expected["python"] == list(sys.version_info[:2])


def tables(url):
    engine = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"), poolclass=sa.NullPool)
    with engine.connect() as connection:
        found = sa.inspect(connection)
        return {
            name: [
                {one["name"]: one | {"type": str(one["type"])} for one in found.get_columns(name)},
                found.get_pk_constraint(name),
                found.get_indexes(name),
            ]
            for name in found.get_table_names()
        } | {"format": connection.scalar(sa.text("SELECT version_num FROM alembic_version"))}


def test_the_first_release_has_all_its_recordings():
    studies = ["confirm", "function", "gp", "lab", "memory", "models", "proposals", "review"]
    assert {f"release-0.1.0/{name}" for name in studies} <= set(RECORDINGS)


@pytest.mark.parametrize("recording", RECORDINGS)
def test_a_finished_run_opens_whole_and_is_found_again_at_no_cost(desk, recorded, recording):
    run = recorded(recording, "finished")
    head = run.expected["finished"]["summary"]["head"]
    assert_whole(run, "finished")
    assert_verifies(desk, run.id, head)
    assert_verifies(desk, run.bundle, head)
    desk.call("logs", run.id, "--calls")
    if is_found_again(run):
        assert_kept(run.run(), run.expected["finished"]["summary"])
        assert run.starts() == run.requests() == []


@pytest.mark.parametrize("recording", RECORDINGS)
def test_running_the_study_again_continues_a_paused_run(desk, recorded, recording):
    run = recorded(recording)
    assert_whole(run, "paused")
    for record in (run.id, run.bundle):
        assert_verifies(desk, record, run.expected["paused"]["summary"]["head"])
    assert (run.run()["run"] == run.id) == is_found_again(run)
    if is_found_again(run):
        run.finish()
        assert_finished_as_released(run)


@pytest.mark.parametrize("recording", RECORDINGS)
def test_a_paused_run_in_postgresql_opens_whole_and_resumes_without_its_study(
    desk, recorded, recording, postgres
):
    run = recorded(recording, database=postgres.new_database())
    (desk.folder / "study.toml").unlink(missing_ok=True)
    assert_whole(run, "paused")
    if is_found_again(run):
        run.run() if run.name == "function" else run.resume()  # only its own program can call a function
        run.finish()
        assert_finished_as_released(run)


@pytest.mark.parametrize("recording", named("lab"))
def test_a_released_ledger_migrates_to_the_tables_of_a_new_one(
    desk, recorded, recording, ledger_url, request
):
    on_server = ledger_url.startswith("postgresql")
    run = recorded(
        recording, database=request.getfixturevalue("postgres").new_database() if on_server else None
    )
    desk.call("status", run.id)
    desk.call("submit", "study.toml", "--ledger", ledger_url)
    assert tables(desk.env["TRIALFLEET_LEDGER"]) == tables(ledger_url)


@pytest.mark.parametrize("recording", named("lab"))
def test_a_sheet_that_is_out_is_still_the_one_asked_for_and_can_be_told_at_once(recorded, recording):
    run = recorded(recording)
    kept = run.sheet()
    run.ask()
    assert kept
    assert_kept(run.sheet(), kept)
    run.finish()
    assert_finished_as_released(run)


@pytest.mark.parametrize("recording", named("review"))
def test_the_branch_of_an_evolved_repository_is_written_again_with_the_same_hashes(desk, recorded, recording):
    run = recorded(recording, "finished")
    released = git(desk.folder, "rev-parse", branch := f"trialfleet/{run.id}")
    assert released != git(desk.folder, "rev-parse", "main")
    git(desk.folder, "branch", "-D", branch)
    desk.call("branch", run.id)
    assert git(desk.folder, "rev-parse", branch) == released


@pytest.mark.parametrize("recording", named("models"))
def test_evaluations_replay_from_recorded_replies(desk, recorded, recording):
    run = recorded(recording, "finished")
    desk.call("replay", run.id)
    assert run.starts() == sorted(run.expected["paused"]["starts"] + run.expected["finished"]["starts"])
    assert run.requests() == []


@pytest.mark.parametrize("recording", named("review"))
def test_a_released_run_has_a_report(desk, recorded, recording):
    run = recorded(recording, "finished")
    desk.call("report", run.id, "-o", "report.html")
    assert run.id in (desk.folder / "report.html").read_text()
