"""sbatch scripts that people already have."""

import itertools
import json
from pathlib import Path

import pytest
from support.site import until

from hpckit.slurm.batch_script import read_batch_script
from hpckit.slurm.records import megabytes
from hpckit.slurm.request import read_request
from hpckit.spec.problems import Problems


def script(*lines):
    return "\n".join(["#!/bin/bash", *lines, ""])


def test_it_runs_as_under_sbatch_with_its_log_folder_made(slurm):
    text = script(
        "#SBATCH -J 'my job' -o logs/new/%x-%4j.out",
        "#SBATCH -e errors/%u.txt",
        'echo "$1 $PWD $SLURM_SUBMIT_DIR"; cat code; echo oops >&2',
    )
    slurm.write({"jobs/job.sbatch": text, "code": "first"})
    run = slurm.finish("jobs/job.sbatch", "--", "a $b")
    assert (run["id"], run["workdir"]) == ("my job-1", str(slurm.project))
    assert run["log"] == f"{slurm.project}/logs/new/my job-{run['job_ids'][0].zfill(4)}.out"
    assert run["text"] == f"a $b {slurm.project} {slurm.project}\nfirst"
    assert (slurm.project / "errors/researcher.txt").read_text() == "oops\n"

    slurm.write({"jobs/job.sbatch": script("exit 1"), "code": "second"})
    (again,) = slurm.json("rerun", run["id"], "--time", "7m", cwd=slurm.home)
    assert slurm.job_field(again, "TimeLimit") == "7:00"
    assert slurm.completed(again)["text"].endswith("second")


@pytest.mark.parametrize(
    "typed", ["a#b", "'a b' # c", r'"a\"b"', r"a\#b", "a'b c'\"d\"", r"'a\'b'", "50%é", r"a\\b", "x&y|z"], ids=range(9)
)
def test_hpckit_reads_a_directive_as_slurm_does(slurm, typed):
    text = script("#SBATCH --hold", f"#SBATCH --comment {typed}", "true")
    slurm.write({"job.sh": text})
    ours = read_batch_script(text, "job.sh", Problems()).components[0]["comment"].value
    assert slurm.job_field(slurm.submit("job.sh"), "Comment") == ours


def test_slips_are_named_with_their_lines(slurm):
    text = script("#SBATCH -o out.$USER", "set -e", "#SBATCH -t 9:00:00", "echo ran").replace("\n", "\r\n")
    slurm.write({"job.sh": text.encode("utf-8-sig")})
    done = slurm.hpckit("submit", "job.sh", "--follow")
    assert [line.split()[1] for line in done.stderr.splitlines()[:3]] == ["job.sh:1:", "job.sh:4:", "job.sh:2:"]
    assert "ran" in done.stdout.split()

    slurm.write({"job.sh": script("#SBATCH -o $HOME/logs/x", "#SBATCH -t 9:00:00", "#SBATCH -D gone", "#SBATCH -W")})
    lines = slurm.refused("check", "job.sh").splitlines()
    assert [line.split()[0] for line in lines] == [f"job.sh:{number}:" for number in range(2, 6)]
    slurm.write({"job.sh": "#SBATCH -t 5\ntrue"})
    assert "#!/bin/bash" in slurm.refused("submit", "job.sh")
    slurm.write({"job.sh": script("#SBATCH -o %j/log", "echo ran")})
    if slurm.slurm_version() >= (23, 2):  # it makes the folder itself
        run = slurm.finish("job.sh")
        assert (run["log"], run["text"]) == (f"{slurm.project}/{run['job_ids'][0]}/log", "ran\n")
    else:
        assert "Move %j to the file" in slurm.refused("submit", "job.sh")


@pytest.mark.parametrize(
    ("line", "words"),
    {
        "#SBATCH --partiton=cpu": "unrecognized option",
        "#SBATCH -t 9:00:00": "Use --time=04:00:00",
        "#SBATCH -p a800 --gpus-per-node=8": "Use --gpus-per-node=4.",
        "#SBATCH -N1 --ntasks-per-node=8 -c 8": "of partition cpu. Run `hpckit avail`",
        "#SBATCH -o /usr/x.out": "cannot write to /usr",
        "#SBATCH -o .": "is a folder",
        "module load x\nsource venv/bin/activate\npython3 gone.py": "there is no gone.py",
    }.items(),
    ids=range(7),
)
def test_check_and_submit_refuse_alike(slurm, line, words):
    slurm.write({"job.sh": script(line)})
    assert all(words in slurm.refused(command, "job.sh") for command in ("check", "submit"))


def test_what_sbatch_takes_is_taken_unchanged(slurm):
    slurm.write({"job.sh": script("#SBATCH --wckey=$USER", "# caf\xe9", 'printf "a\rb" | wc -l').encode("latin-1")})
    assert slurm.finish("job.sh")["text"] == "0\n"
    slurm.write({"job.sh": script("#SBATCH -D /tmp -o /dev/null", "true")})
    slurm.finish("job.sh")


@pytest.mark.parametrize(("reach", "name"), [("--full", "USR1"), ("--full", "TERM"), ("--batch", "ALRM")])
def test_a_signal_arrives_once(slurm, reach, name):
    loop = "until [[ -e go ]]; do sleep 0.1 & wait; done; true"
    slurm.write({"job.sh": script(f"trap 'echo caught' {name}", "trap 'touch go' USR2", "echo started", loop)})
    run = slurm.submit("job.sh")
    slurm.logged(run, "started")
    slurm.call("scancel", reach, f"--signal={name}", run["job_ids"][0])
    slurm.logged(run, "caught")
    slurm.call("scancel", "--batch", "--signal=USR2", run["job_ids"][0])
    assert slurm.completed(run)["text"].count("caught") == 1


def test_an_array_is_explained_by_its_own_failed_task(slurm):
    for command in ("python3 -c 'import torhc'", "echo task $SLURM_ARRAY_TASK_ID; exit $((SLURM_ARRAY_TASK_ID % 2))"):
        slurm.write({"arr.sh": script("#SBATCH -a 0-2 -o logs/%x-%j.out", command)})
        run = slurm.submit("arr.sh", "--wait", code=1)
    assert slurm.hpckit("logs").stdout == "task 1\n"
    found = slurm.json("why")
    assert (found["cause"], found["message"][:15]) == ("failed", "Task 1 of arr-2")
    assert slurm.json("why", f"{run['job_ids'][0]}_2")["id"] == "arr-2"


@pytest.mark.parametrize(
    ("first", "state"), [("trap 'exit 0' TERM; kill $PPID; sleep 600 & wait", "COMPLETED"), ("kill -9 $PPID", "FAILED")]
)
@pytest.mark.parametrize("mini", [{"min_job_age": 2}], indirect=True)
def test_a_task_that_slurm_forgot_before_the_array_ended(mini, first, state):
    last = "until [[ -e go ]]; do sleep 0.1; done"
    mini.write({"job.sh": script("#SBATCH -a 0-1", f"if ((SLURM_ARRAY_TASK_ID)); then {last}; else {first}; fi")})
    run = mini.submit("job.sh")
    until(lambda: mini.sh("squeue -h -r -t all -o '%K %T'") == "1 RUNNING\n")
    (mini.project / "go").touch()
    assert mini.json("wait", run["id"], code=None)[0]["state"] == state


def test_flags_overrule_the_script(slurm):
    slurm.write(
        {"job.sh": script("#SBATCH -t 9:00:00 --mem-per-cpu=100G --gpus-per-node=8", "echo $CUDA_VISIBLE_DEVICES")}
    )
    run = slurm.finish("job.sh", "-p", "a800", "--gpu", "2", "--mem", "1G", "-n", "other")
    assert (run["id"], len(run["text"].split(","))) == ("other-1", 2)


def test_a_signal_to_the_batch_shell_reaches_the_script(slurm):
    slurm.write({"job.sh": script("trap 'echo warned; sleep 0.5; exit 7' USR1", "echo started", "sleep 600 & wait")})
    run = slurm.submit("job.sh")
    slurm.logged(run, "started")
    slurm.call("scancel", "--batch", "--signal=USR1", run["job_ids"][0])
    assert slurm.json("wait", code=1)[0]["exit_code"] == 7
    assert "warned" in slurm.hpckit("logs").stdout


def test_a_script_that_requeues_itself(slurm):
    slurm.write({"job.sh": script("[[ $SLURM_RESTART_COUNT ]] || { scontrol requeue $SLURM_JOB_ID; sleep 600; }")})
    assert slurm.finish("job.sh")["exit_code"] == 0


def test_a_heterogeneous_job(slurm):
    slurm.write(
        {"job.sh": script("#SBATCH -p cpu", "#SBATCH hetjob", "#SBATCH -p a800 -t 9-0", "echo $SLURM_HET_SIZE")}
    )
    assert "job.sh, component 2: 9 days is over" in slurm.refused("submit", "job.sh")
    slurm.sh("sed -i s/9-0/5/ job.sh")
    assert slurm.finish("job.sh")["text"] == "2\n"


@pytest.mark.parametrize("forgotten", [False, True])
def test_an_array_completes_only_if_every_task_does(mini, forgotten):
    for name, code in (("good", 0), ("bad", 3)):
        mini.write({f"{name}.sh": script("#SBATCH -a 0-2%1", f"exit $((SLURM_ARRAY_TASK_ID == 1 ? {code} : 0))")})
        mini.hpckit("submit", f"{name}.sh")
    until(lambda: not mini.sh("squeue -h"))
    if forgotten:
        mini.cluster.forget()
    assert [(run["state"], run["exit_code"]) for run in mini.json("ps")] == [("COMPLETED", 0), ("FAILED", 3)]


def test_an_array_has_not_completed_if_a_task_was_cancelled_while_it_waited(slurm):
    slurm.write({"job.sh": script("#SBATCH -a 1,3-5:2", "true")})
    run = slurm.submit("job.sh", "--hold")
    slurm.call("scancel", f"{run['job_ids'][0]}_3")
    slurm.hpckit("release", run["id"])
    (run,) = slurm.json("wait", code=1)
    assert (run["state"], run["reason"]) == ("CANCELLED", "NeverStarted")
    assert slurm.json("why")["message"].startswith("Only 2 of the 3 tasks")


def test_an_array_is_cancelled_whole(slurm):
    slurm.write({"job.sh": script("#SBATCH -a 0-3%1", "echo started; sleep 600")})
    run = slurm.submit("job.sh")
    until(lambda: "started" in slurm.hpckit("logs").stdout)
    assert slurm.show(run)["state"] == "RUNNING"
    slurm.hpckit("cancel", run["id"])
    assert slurm.json("wait", code=1)[0]["state"] == "CANCELLED"


def test_a_script_with_the_line_ends_of_an_old_mac(local):
    local.write({"job.sh": script("#SBATCH -c 2", "echo $SLURM_CPUS_PER_TASK").replace("\n", "\r").encode()})
    assert local.finish("job.sh")["text"] == "2\n"


def test_any_interpreter_and_no_slurm(local):
    program = "import os; print(os.getcwd(), os.environ['SLURM_CPUS_PER_TASK'])"
    local.write({"job.py": f"#!/usr/bin/env python3\n#SBATCH -p gpu -c 3\n{program}"})
    assert "job.py:2: there is no Slurm here" in local.refused("submit", "job.py")
    run = local.finish("job.py", "-p", "local")
    assert run["text"] == f"{local.project} 3\n"
    assert Path(run["log"]).parent == Path(run["dir"])


def test_flags_come_first_then_the_script_and_then_the_shells_variables(slurm):
    script = "#!/bin/bash\n#SBATCH --time=7\necho $SLURM_ARRAY_TASK_ID $WORD\ncat >inner <<'E'\n#SBATCH -p x\nE"
    slurm.write({"job.sbatch": script, "exp.yaml": "run: 'true'\ntime: 7m"})
    variables = {
        "SBATCH_PARTITION": "a800",
        "SBATCH_TIMELIMIT": "9",
        "SBATCH_CONSTRAINT": "nosuch",
        "SBATCH_MEM_PER_NODE": "700",
    }
    for file, more in (("exp.yaml", []), ("job.sbatch", ["--array", "4", "--sbatch", "export=ALL,WORD=a"])):
        done = slurm.hpckit("submit", file, "-C", "ib", "--sbatch", "nice=3", "--wait", "--json", *more, env=variables)
        assert "Ignoring SBATCH_CONSTRAINT, SBATCH_TIMELIMIT." in done.stderr
        assert "ignores this directive" not in done.stderr
        (run,) = json.loads(done.stdout)
        told = slurm.sh(f"scontrol show job {run['job_ids'][0]}")
        assert all(word in told for word in ("Partition=a800", "Limit=00:07:00", "Features=ib", "Nice=3", "Node=700M"))
    assert slurm.hpckit("logs", run["id"]).stdout == "4 a\n"
    assert slurm.json("rerun", run["id"], "--hold")[0]["partition"] == "a800"


def test_a_script_that_asks_slurm_for_its_path_finds_its_siblings(slurm):
    own = "$(scontrol show job $SLURM_JOB_ID | awk -F= '/Command=/{print $2}')"
    script = f'#!/bin/sh\n. "$(dirname "{own}")/common.sh"\nbasename "$(squeue -h -j $SLURM_JOB_ID -o %o)"'
    slurm.write({"jobs/a.sbatch": script, "jobs/common.sh": "echo sibling"})
    assert slurm.finish("jobs/a.sbatch")["text"] == "sibling\na.sbatch\n"


@pytest.mark.parametrize(
    ("directives", "message"),
    [
        ("-p a800 --gres=gpu:8", "--nodes 2 and start the program with srun"),
        ("-o /gpfs/ada/%j.out", "there is no folder /gpfs here"),
        ("--array=0-9999999", "over the cluster's MaxArraySize"),
    ],
)
def test_advice_is_something_that_a_script_can_do(slurm, directives, message):
    slurm.write({"job.sbatch": f"#!/bin/bash\n#SBATCH {directives}\ntrue"})
    assert message in slurm.refused("check", "job.sbatch")


def test_the_summary_of_a_request_is_what_slurm_allocates(slurm):
    tasks = ["", "nodes=2", "ntasks=3", "ntasks=4 ntasks-per-node=2", "nodes=2 ntasks-per-node=2", "nodes=2 ntasks=3"]
    gpus = ["", "gres=gpu:1", "gpus-per-node=a800:2", "gpus-per-task=a800:1", "gpus=2"]
    others = ["mem=100M", "cpus-per-task=4 mem-per-cpu=100M", "cpus-per-gpu=3 mem-per-gpu=100M"]
    asked = {}
    for words in map(" ".join, itertools.product(tasks, gpus, others)):
        command = ("sbatch", "--parsable", "-pa800", "-o/dev/null", "--wrap=true", *(f"--{w}" for w in words.split()))
        is_complete = "per-gpu" not in words or words.count("gpu") > 2
        # For this pair, Slurm 22.05 allocates more GPUs than the job asks for.
        is_miscounted = "gpus-per-task" in words and "cpus-per-gpu" in words
        if is_complete and not is_miscounted and not (done := slurm.call(*command, code=None)).returncode:
            asked[done.stdout.strip()] = words

    def allocations():
        rows = slurm.sh(f"squeue -h -t all -j {','.join(asked)} -O JobID:20,State:20,tres-alloc:200").splitlines()
        return all("COMPLETED" in row for row in rows) and [row.split() for row in rows]

    assert len(asked) > 60
    differences = []
    for job_id, _, text in until(allocations):
        real = dict(entry.split("=") for entry in text.split(","))
        options = dict(word.split("=") for word in asked[job_id].split())
        request = read_request(options)
        if request.leaves_nodes_open and int(real["node"]) > request.nodes:  # Other jobs had left no node with room.
            request = read_request(options | {"nodes": real["node"]})
        ours = request.totals()
        real = [int(real["node"]), int(real["cpu"]), int(real.get("gres/gpu", 0)), megabytes(real["mem"])]
        if real != [ours[name] for name in ("node", "cpu", "gres/gpu", "mem")]:
            differences.append((asked[job_id], real, ours))
    assert not differences, "\n".join(map(str, differences))
    slurm.write({"job.sbatch": "#!/bin/bash\n#SBATCH -p a800 -n4 --ntasks-per-node=2 -c4 --gpus-per-task=a800:1\ntrue"})
    assert "2 nodes, each with 2 a800 GPUs, 8 CPUs" in slurm.sh("hpckit check job.sbatch 2>&1")
    slurm.write({"job.sbatch": "#!/bin/bash\n#SBATCH -p a800 -n4 -c4 --gpus-per-task=1\ntrue"})
    assert "at least 4 GPUs, 16 CPUs in all" in slurm.sh("hpckit check job.sbatch 2>&1")
    slurm.write({"job.sbatch": "#!/bin/bash\n#SBATCH -p a800 -N2 -n4\nsrun true"})
    assert ": 4 CPUs in all on 2 nodes" in slurm.sh("hpckit check job.sbatch 2>&1")
    slurm.write({"exp.yaml": "run: srun true\npartition: a800\nnodes: 2"})
    assert "2 nodes, each with 3 a800 GPUs" in slurm.sh("SBATCH_GRES=gpu:a800:3 hpckit check exp.yaml 2>&1")
