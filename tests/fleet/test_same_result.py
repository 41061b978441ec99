def test_a_fleet_gives_the_same_result_as_embedded_workers(desk, fleet):
    study = {"forecaster": {"kind": "gp"}, "design": {"replicates": 5}}
    fleet.worker("--pool", "forecast", "--pool", "allocate", slots=1)
    fleet.worker("--pool", "evaluate", slots=1)
    remote = fleet.run(**study)
    assert remote["result_digest"] == desk.run(**study)["result_digest"]
    assert remote["evaluations"] == 5 * (4 + 2 * 3 * 2)
    fleet.call("verify", remote["run"], "--head", remote["head"])
