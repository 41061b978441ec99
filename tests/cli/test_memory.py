"""What a summary says of earlier results, and of a table's repeated rows."""

ASYNC = {"kind": "async", "evaluations": 3, "sample": 1}


def test_the_best_of_memory_is_its_best_mean_and_stands_beside_the_runs_own(desk):
    rows = ["0,0,90,ok", "0,0,10,ok", "1,1,60,ok", "1,1,62,ok", "2,2,99,crashed"]
    desk.write("earlier.csv", "\n".join(["x,y,score,status", *rows]))
    summary = desk.run(design=ASYNC, memory={"file": "earlier.csv"})
    expected = {"params": {"x": 1, "y": 1}, "metrics": {"score": 61}, "n": 2, "in_space": True}
    assert summary["memory_best"].items() >= expected.items() and summary["best"]["metrics"]["score"] < 1
    shown = " ".join(desk.call("status", "small").out.split())
    assert "Best in [memory]: score = 61, the mean of 2 rows, with x = 1, y = 1. That is better" in shown


def test_a_best_that_is_one_of_several_rows_says_so_and_unmeasured_options_are_never_picked(desk):
    desk.write("table.csv", "x,score\n1,90\n1,70\n2,5\n3,not measured yet\n")
    done = desk.call("run", desk.study(options={"file": "table.csv"}, design=ASYNC))
    assert "one draw from the option's 2 repeated rows, whose mean score is 80" in " ".join(done.out.split())
    assert sorted(line["params"]["x"] for line in desk.export("small")) == [1, 2]
