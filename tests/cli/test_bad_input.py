import pytest

TABLE = {"kind": "table", "file": "table.csv"}


def refused(desk, *arguments):
    done = desk.call(*arguments, code=2)
    assert done.out == "" and done.err.startswith("error: ") and done.err.count("\n") == 1
    assert not (desk.folder / ".trialfleet").exists()
    return done.err


@pytest.mark.parametrize("command", ["check", "run", "submit"])
def test_a_missing_or_broken_study_file_is_named(desk, command):
    assert "nowhere.toml" in refused(desk, command, "nowhere.toml")
    desk.write("broken.toml", 'name = "a"\n[design\n')
    assert "line 2" in refused(desk, command, "broken.toml")


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"design": {"round": 3}}, 'study.toml: [design] has no key "round"; did you mean "rounds"?'),
        ({"evaluator": {**TABLE, "fiel": "x"}}, '[evaluator] has no key "fiel"; did you mean "file"?'),
        ({"evaluator": {**TABLE, "file": "gone.csv"}}, "gone.csv"),
        ({"evaluator": {**TABLE, "concurrency": 0}}, "[evaluator] concurrency is 0"),
        ({"evaluator": {"file": "table.csv"}}, '[evaluator] needs the key "kind"'),
        (
            {"evaluator": {"kind": "command", "command": ["x"], "files": ["gone.py"]}},
            'no file matches "gone.py"',
        ),
        ({"evaluator": {"kind": "command", "command": ["x"], "files": ["../x"]}}, "inside the folder"),
        ({"forecaster": {"kind": "randon"}}, 'did you mean "random"?'),
        ({"metrics": {"scores": "max"}}, '"scores"'),
        ({"metrics": {"score": "max", "SCORE": "min"}}, "differ only in case"),
        ({"metrics": {"x": "max"}}, "both a parameter"),
        ({"design": {"sample": 49}}, "sample is 49, but there are only 48 options"),
        ({"design": {"rounds": 100_000, "replicates": 100}}, "the limit for one run"),
        ({"design": {"plateau": 3}}, "needs [evolve]"),
        ({"options": None}, 'needs the key "options"'),
        ({"gateway": {"models": {"small": {}}}}, "[gateway] is for programs"),
        ({"memory": {"runs": ["earlier"]}}, "no ledger"),
        (
            {"forecaster": {"kind": "command", "command": ["x"], "files": ["*.csv"]}},
            "pins table.csv, which holds",
        ),
    ],
)
def test_a_wrong_study_gets_one_message_and_records_nothing(desk, tables, message):
    assert message in refused(desk, "run", desk.study(**tables))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ledger", "mysql://user:hunter2@127.0.0.1/db"], "mysql://user:***@127.0.0.1/db"),
        (["--broker", "amqp://user:hunter2@127.0.0.1"], "not a Redis URL"),
        (["--lease-seconds", "0"], "LEASE_SECONDS"),
    ],
)
def test_a_wrong_setting_is_named_without_its_password(desk, flags, message):
    said = refused(desk, "run", desk.study(), *flags)
    assert message in said and "hunter2" not in said


def test_reading_commands_create_no_ledger(desk):
    assert "no ledger" in refused(desk, "verify", "small")
    assert desk.call("status").out == "No runs yet.\n" and not (desk.folder / ".trialfleet").exists()


def test_an_unknown_run_or_an_unwritable_file_is_named(desk):
    run = desk.run()["run"]
    assert f'did you mean "{run}"' in desk.call("status", run[:-1] + "z", code=2).err
    assert "No such file or directory" in desk.call("export", run, "-o", "gone/out.csv", code=2).err


def test_init_overwrites_nothing(desk):
    desk.write("bench.py", "mine")
    assert "bench.py already exists" in refused(desk, "init")
    assert (desk.folder / "bench.py").read_text() == "mine" and not (desk.folder / "study.toml").exists()


def test_check_shows_columns_and_cost_warns_of_waste_and_runs_nothing(desk):
    done = desk.call("check", desk.study(evaluator=desk.program(), design={"replicates": 10}))
    assert "x  number  8 levels" in done.out and "at most 160 evaluations" in done.out
    assert "more than measuring every one of the 48 options" in done.err
    assert desk.starts() == [] and not (desk.folder / ".trialfleet").exists()


def test_a_forecaster_may_not_mount_the_results(desk):
    forecaster = {"kind": "command", "command": ["x"], "isolation": "bubblewrap", "mounts": [desk.folder]}
    assert "would see" in refused(desk, "run", desk.study(forecaster=forecaster))
