import signal

from support.repos import by_turn, candidates, evolving, git
from support.servers import wait_for

CLIMB = "save(value=int(knobs['value']) + 1)"


def snapshot(folder):
    index = (folder / ".git/index").read_bytes()
    return index, git(folder, "rev-parse", "HEAD", "main"), (folder / "knobs.txt").read_text()


def test_keeps_become_commits_and_the_users_work_is_untouched(desk):
    moves = ["save(value=2); write('extra/a b.txt'); said = '--exec $(x)\\x1b'", "save(value=0)"]
    moves.append("save(value=3); os.remove('extra/a b.txt')")
    study = evolving(desk, by_turn(*moves), design={"rounds": 3})
    desk.write("knobs.txt", "value=100\n")
    before = snapshot(desk.folder)
    done = desk.call("run", desk.study(**study), "--json")
    branch = f"trialfleet/{done.json['run']}"
    assert ".trialfleet" not in git(desk.folder, "--no-optional-locks", "status", "--porcelain")
    assert snapshot(desk.folder) == before and "uncommitted changes" in done.err
    assert git(desk.folder, "log", "--format=%s", branch).splitlines() == ["turn 2", "--exec $(x)", "Start"]
    assert git(desk.folder, "show", f"{branch}~:extra/a b.txt") == "x"
    assert git(desk.folder, "diff", "--name-only", "main", branch) == "knobs.txt"
    message = git(desk.folder, "log", "-1", "--format=%B", branch)
    decided = [r["hash"] for r in desk.export(done.json["run"], "--receipts") if r["phase"] == "decide"]
    assert (
        f"Trialfleet-Receipt: {decided[2]}" in message and "Before: score = 2\nAfter:  score = 3" in message
    )
    assert "+value=0" in desk.call("logs", done.json["run"]).out


def test_the_ledger_alone_rebuilds_the_branch(desk, tmp_path):
    run = desk.run(**evolving(desk, CLIMB, design={"rounds": 2}))["run"]
    branch = f"trialfleet/{run}"
    tip = git(desk.folder, "rev-parse", branch)
    git(desk.folder, "branch", "-D", branch)
    desk.call("branch", run)
    assert git(desk.folder, "rev-parse", branch) == tip
    git(tmp_path, "init", "-q", "empty")
    desk.call("branch", run, "--repo", tmp_path / "empty")
    assert git(tmp_path / "empty", "rev-parse", f"{branch}^{{tree}}") == git(
        desk.folder, "rev-parse", f"{tip}^{{tree}}"
    )


def test_a_branch_that_the_user_has_taken_over_is_left_alone(desk):
    run = desk.run(**evolving(desk, CLIMB))["run"]
    git(desk.folder, "checkout", "-q", f"trialfleet/{run}")
    assert "checked out" in desk.call("branch", run, code=2).err
    git(desk.folder, "commit", "-q", "--allow-empty", "-m", "Mine")
    git(desk.folder, "checkout", "-q", "main")
    desk.call("branch", run, code=2)
    desk.call("run", "study.toml")
    assert git(desk.folder, "log", "-1", "--format=%s", f"trialfleet/{run}") == "Mine"


def test_a_folder_inside_a_repository_keeps_its_place(desk):
    study = evolving(desk, CLIMB, files={"sub/knobs.txt": "value=5\n"})
    desk.write("sub/checks/bench.py", (desk.folder / "checks/bench.py").read_text())
    git(desk.folder, "add", "sub")
    git(desk.folder, "commit", "-qm", "More")
    study["evolve"]["repo"] = "sub"
    run = desk.run(**study)["run"]
    assert git(desk.folder, "diff", "--name-only", "main", f"trialfleet/{run}") == "sub/knobs.txt"


def test_more_rounds_buy_only_new_proposals_even_if_the_study_is_committed(desk):
    study = evolving(desk, CLIMB, design={"rounds": 1})
    for rounds in (1, 2):
        git(desk.folder, "add", desk.study(**study | {"design": study["design"] | {"rounds": rounds}}))
        git(desk.folder, "commit", "-qm", "Study")
        run = desk.call("run", "study.toml", "--json").json["run"]
    with desk.history(run) as history:
        assert [attempt.phase for attempt in history.attempts].count("propose") == 1


def test_killing_any_part_continues_to_the_same_branch(desk, fleet):
    agent, design = "save(value=int(knobs['value']) + request['seed'] % 7 - 2)", {"rounds": 5, "batch": 2}
    calm = desk.run(**evolving(desk, agent, design=design))
    run = fleet.call("submit", fleet.study(**evolving(fleet, agent, design=design))).out.strip()
    parts = [fleet.worker(), fleet.start("coordinator")]
    for part, seen, again in zip(
        parts, (2, 5), (fleet.worker, lambda: fleet.start("coordinator")), strict=True
    ):
        wait_for(lambda seen=seen: fleet.row(run).evaluations >= seen)
        part.signal(signal.SIGKILL)
        again()
    assert fleet.call("wait", run, "--json").json["result_digest"] == calm["result_digest"]
    trees = [
        git(d.folder, "log", "--format=%T", f"trialfleet/{r}") for d, r in ((desk, calm["run"]), (fleet, run))
    ]
    assert trees[0] == trees[1] and len(trees[0].split()) > 2
    with fleet.history(run) as history:
        bought = [a.tasks[0] for a in history.attempts if a.phase == "propose" and a.state == "reported"]
    assert len(bought) == len(set(bought)) == len(candidates(fleet, run)) == 10
