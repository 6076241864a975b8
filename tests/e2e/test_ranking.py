"""Which trial of a sweep is the best, and what the leaderboard says about that."""

from pathlib import Path

import pytest

# By the last value, trial 0 wins. By the best value, trial 1 does. Trial 2 diverges.
CURVES = """
    import os
    for step, loss in enumerate([(4, 3.5, 3.17), (3.3, 3.09, 3.4), (3.6, "nan", "nan")][int(os.environ["n"])], 1):
        print(f"step {step}: val_loss {loss}")
"""


def sweep(site, metric, program=CURVES, more=""):
    exp = f"name: s\nrun: python3 train.py\nmetric: {{name: val_loss, {metric}}}\nsweep: {{params: {{n: 0..2}}{more}}}"
    site.write({"train.py": program, "exp.yaml": exp})
    return site.finish()


def rows(site):
    return [line.split() for line in site.hpckit("show", "s").stdout.splitlines() if line.startswith("s-1.")]


@pytest.mark.parametrize(("summary", "best", "value"), [("last", 0, 3.17), ("best", 1, 3.09), ("mean", 1, 3.263333)])
def test_the_summary_chooses_the_best_trial_everywhere(local, summary, best, value):
    run = sweep(local, f"goal: min, summary: {summary}")
    facts = local.show(run)
    assert (facts["best"]["id"], facts["best"]["value"]) == (f"s-1.{best}", pytest.approx(value))
    assert [(trial["last"], trial["best"]) for trial in facts["trials"]] == [(3.17, 3.17), (3.4, 3.09), (None, 3.6)]
    assert local.json("ps")[0]["metric"]["value"] == facts["best"]["value"]
    assert local.json("ps")[0]["metric"]["summary"] == summary
    assert f"val_loss {value:.5g} ({summary})" in local.hpckit("ps").stdout
    row = local.hpckit("metrics", "s.best").stdout.splitlines()[-1].split()
    assert row[2:4] == (["3.17", "3.17"] if summary == "last" else [f"{value:.5g}", f"({summary})"])
    assert local.json("show", "s.best")["id"] == local.json("why", "s-1.best")["id"] == f"s-1.{best}"
    again = local.completed(local.json("rerun", "s-1.best")[0])
    assert (again["vars"], again["metric"]["value"]) == ({"n": str(best)}, facts["best"]["value"])


def test_the_leaderboard_shows_both_values_and_nan(local):
    run = sweep(local, "goal: min")
    assert rows(local) == [
        ["s-1.0", "COMPLETED", "3.17", "3.17", "0"],
        ["s-1.1", "COMPLETED", "3.4", "3.09", "1"],
        ["s-1.2", "COMPLETED", "NaN", "3.6", "2"],
    ]
    assert "last values would choose s-1.0 (3.17), and the best values s-1.1 (3.09)" in local.hpckit("show").stdout
    assert local.show(run)["trials"][2]["not_finite"] == "NaN"
    assert "Its val_loss has been NaN since step 2" in local.json("why", "s-1.2")["message"]
    assert "The last val_loss of s-1.2 is NaN" in local.json("why", "s-1")["message"]


def test_best_is_refused_where_there_is_none(local):
    sweep(local, "goal: min", "print('val_loss: nan')")
    assert "none has completed with a number for val_loss" in local.refused("show", "s.best")
    local.finish("-n", "one", "--", "true")
    assert "one-1 is not a sweep" in local.refused("logs", "one.best")
    local.write({"exp.yaml": "run: 'true'\nmetric: {name: x, summary: best}"})
    assert "Add `goal: min` or `goal: max`" in local.refused("submit")


def test_a_value_behind_a_long_log_counts(local):
    program = """
        import os
        n = int(os.environ["n"])
        print(f"val_loss: {9 - n}")
        print("\\r 50%|#####     | 5/10 [00:01<00:01,  5.00it/s]" * (500_000 if n == 2 else 1))
    """
    run = sweep(local, "goal: min", program)
    assert Path(local.show(run)["trials"][2]["log"]).stat().st_size > 21 * 1024**2
    assert (local.show(run)["best"]["id"], local.show(run)["best"]["value"]) == ("s-1.2", 7)


def test_folds_are_ranked_by_their_mean(local):
    program = """
        import os
        for fold, loss in enumerate([(0.1, 0.2, 0.51), (0.9, 0.9, 0.18), (1, 1, 1)][int(os.environ["n"])]):
            print(f"Fold {fold}\\nepoch 1 val_loss: 2\\nepoch 2 val_loss: {loss}")
    """
    facts = local.show(sweep(local, "goal: min", program))
    assert [trial["value"] for trial in facts["trials"]] == [0.27, 0.66, 1]
    assert "trained up to 3 times" in facts["notes"][0]
    assert local.hpckit("metrics", "s.0").stdout.splitlines()[-4].split()[:3] == ["val_loss", "s-1.0", "0.27"]


def test_asha_says_why_it_stops_nothing(local):
    program = "import os\nfor _ in range(5): print('val_loss:', os.environ['n'])"
    run = sweep(local, "goal: min", program, ", asha: {min_step: 20}")
    for text in (run["text"], local.hpckit("show").stdout, local.hpckit("why").stdout):
        assert "ASHA has stopped no trial" in text
        assert "val_loss is printed with no step" in text


def test_asha_prunes_by_a_step_on_the_next_line(local):
    program = """
        import os, time
        n = int(os.environ["n"])
        print(f"val_loss:{n} lr:1\\nframe:1000\\nval_loss:{n}.5 lr:1\\nframe:2000")
        time.sleep(999 if n else 0)
    """
    facts = local.show(sweep(local, "goal: min", program, ", parallel: 1, asha: {min_step: 2000}"))
    assert [(trial["state"], trial["value"]) for trial in facts["trials"]] == [
        ("COMPLETED", 0.5),
        ("PRUNED", 1.5),
        ("PRUNED", 2.5),
    ]
    assert facts["notes"] == []


def test_asha_reads_a_file_if_nothing_is_printed(local):
    program = """
        import os, time
        n = int(os.environ["n"])
        open("metrics.csv", "w").write(f"epoch,step,val_loss\\n0,9,{n}\\n")
        time.sleep(999 if n == 1 else 0)
    """
    facts = local.show(sweep(local, "goal: min", program, ", parallel: 1, asha: {min_step: 5}"))
    assert [(trial["state"], trial["value"]) for trial in facts["trials"][:2]] == [("COMPLETED", 0), ("PRUNED", 1)]
