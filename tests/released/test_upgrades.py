"""A later release is imitated by adding versions to this one. The released run is paused at 14 of 20."""

from dataclasses import replace

import numpy as np
import pytest

from released.test_recordings import assert_finished_as_released
from trialfleet_core import versions
from trialfleet_core.designs.rounds.design import RoundsDesign
from trialfleet_core.protocol.forecasts import Forecast
from trialfleet_core.space import options
from trialfleet_workers.forecasters.gp import GaussianProcess
from trialfleet_workers.plugins.registry import registered


class Incompatible(GaussianProcess):
    version = "next"
    earlier_versions = ()

    def forecast(self, request, context):
        found = super().forecast(request, context)
        return Forecast(found.success, -np.flip(found.quantiles, axis=2))


class NextGp(Incompatible):
    earlier_versions = (GaussianProcess, *GaussianProcess.earlier_versions)


def add_protocol(monkeypatch, **drawing):
    newest = versions.RULES[versions.newest_protocol()]
    rules = replace(newest, drawing=replace(newest.drawing, **drawing))
    monkeypatch.setitem(versions.RULES, versions.newest_protocol() + 1, rules)


def plan_of(run, name):
    with run.desk.history(name) as history:
        return history.plan


def edit_study(run, old, new):
    text = (path := run.desk.folder / "study.toml").read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize("how", ["run", "resume"])
def test_a_run_continues_beside_a_newer_forecaster_and_protocol(recorded, monkeypatch, how):
    run = recorded("release-0.1.0/gp")
    add_protocol(monkeypatch, widest_radius=0.5)
    with registered("forecaster", "gp", NextGp):
        getattr(run, how)()
        assert_finished_as_released(run)


def test_a_finished_run_is_found_again_and_only_a_new_study_gets_the_newer_versions(recorded, monkeypatch):
    run = recorded("release-0.1.0/gp", stage="finished")
    add_protocol(monkeypatch, widest_radius=0.5)
    with registered("forecaster", "gp", NextGp):
        assert run.run()["run"] == run.id and not run.starts()

        edit_study(run, "rounds = 5", "rounds = 6")
        longer = plan_of(run, run.run()["run"])
        assert (longer.protocol, longer.arms[0].forecaster.version) == (1, "1")

        edit_study(run, 'arms = ["memory"]', 'arms = ["memory", "neutral"]')
        more_arms = run.run()
        assert (plan_of(run, more_arms["run"]).protocol, more_arms["evaluations_paid"]) == (1, 18)

        edit_study(run, "batch = 3", "batch = 1")
        changed = plan_of(run, run.run()["run"])
        assert (changed.protocol, changed.arms[0].forecaster.version) == (versions.newest_protocol(), "next")


def test_a_version_that_is_gone_pauses_the_run_and_is_named(recorded):
    run = recorded("release-0.1.0/gp")
    with registered("forecaster", "gp", Incompatible):
        out = run.desk.call("resume", run.id, code=3).out
    assert 'uses version 1 of the forecaster "gp", but version next is' in out


def test_a_release_that_breaks_an_old_protocol_does_not_blame_the_ledger(recorded, monkeypatch):
    run, first = recorded("release-0.1.0/gp"), versions.RULES[1]
    with monkeypatch.context() as patch:
        patch.setitem(versions.RULES, 1, replace(first, drawing=replace(first.drawing, widest_radius=0.5)))
        assert "continue it with the release that began it" in run.desk.call("resume", run.id, code=1).out
    run.resume()
    assert_finished_as_released(run)


def test_a_released_bundle_recomputes_when_the_conclusion_gains_a_field(recorded, monkeypatch):
    run, conclude = recorded("release-0.1.0/confirm", stage="finished"), RoundsDesign.conclude

    def with_more(*arguments):
        found = conclude(*arguments)
        return found | {"novel": 1, "verdict": found["verdict"] | {"power": 0.8}}

    monkeypatch.setattr(RoundsDesign, "conclude", with_more)
    out = run.desk.call("verify", run.path / "finished-bundle.zip", "--recompute").out
    assert "and the verdict" in out and "Not derived" not in out


def test_a_new_field_of_a_column_or_a_range_changes_no_run_id(recorded, monkeypatch):
    run = recorded("release-0.1.0/gp", stage="finished")
    for changed in (options.Column, options.Range):

        def with_field(self, *arguments, _init=changed.__init__, **keys):
            _init(self, *arguments, **keys)
            vars(self)["when"] = None

        monkeypatch.setattr(changed, "__init__", with_field)
    assert run.id in run.desk.call("check", "study.toml").out
