import pytest

from hpckit.checks.constraints import satisfies
from hpckit.errors import InputError
from hpckit.runs.batch import count_tasks
from hpckit.runs.events import Events
from hpckit.slurm.batch_script import read_batch_script
from hpckit.slurm.request import read_request
from hpckit.spec.problems import Problems


def read(header):
    problems = Problems()
    script = read_batch_script(f"#!/bin/bash\n{header}\ntrue\n", "job.sh", problems)
    problems.raise_if_any()
    return [{name: directive.value for name, directive in part.items()} for part in script.components]


@pytest.mark.parametrize(
    ("line", "options"),
    {
        "-t 30:00": {"time": "30:00"},
        "-N2": {"nodes": "2"},
        "--nodes 4 -n 8": {"nodes": "4", "ntasks": "8"},
        "--exclusive --mem=100G": {"exclusive": True, "mem": "100G"},
        "-J demo   # it's 100% a name": {"job-name": "demo"},
        "-J a#b": {"job-name": "a"},
        '-C "a100|h100"': {"constraint": "a100|h100"},
        "-C gpu&big": {"constraint": "gpu&big"},
        r"""--comment=a'b "c'"\"d" """: {"comment": 'ab "c"d'},
        r"--container-image reg.example\#team/img:1 -H": {"container-image": "reg.example#team/img:1", "hold": True},
        "--plugin-flag --part=a,b": {"plugin-flag": True, "partition": "a,b"},
        "-HO --tasks-per-node=2": {"hold": True, "overcommit": True, "ntasks-per-node": "2"},
        "-t 1\n\n  # a comment\n#SBATCH-t 2": {"time": "2"},
        "-t 1\n##SBATCH -p old\n# SBATCH -p old\n #SBATCH -p old\nset -e\n#SBATCH -J late": {"time": "1"},
    }.items(),
)
def test_forms(line, options):
    assert read(f"#SBATCH {line}") == [options]


def test_a_heterogeneous_job():
    assert read("#SBATCH -c 1\n#SBATCH hetjob\n#SBATCH -c 2") == [{"cpus-per-task": "1"}, {"cpus-per-task": "2"}]


@pytest.mark.parametrize("line", ["-J my job", "-J 'open", "--time\n#SBATCH -N 1", "--mem = 4G"])
def test_a_slip_is_named_with_its_line(line):
    with pytest.raises(InputError, match=r"^job\.sh:2: "):
        read(f"#SBATCH {line}")


@pytest.mark.parametrize(
    ("line", "per_node", "total_gpus"),
    [
        ("--gres=gpu:t4:1,mps:50 -N2", (1, 0, {"t4": 1}), {"t4": 2}),
        ("--gres=gpu", (1, 0, {"": 1}), {"": 1}),
        ("--gres=gpu:0", (1, 0, {}), {}),
        ("--gres=gpu:h100_3g.40gb:1 --mem=32GB", (1, 32768, {"h100_3g.40gb": 1}), {"h100_3g.40gb": 1}),
        ("-G 8", (1, 0, {"": 1}), {"": 8}),
        ("-G a100:8 -N 1-2 --mem-per-gpu=1G --cpus-per-gpu=3", (12, 4096, {"a100": 4}), {"a100": 8}),
        ("--gpus-per-task=1 --ntasks-per-node=4 -c2 -N2 --mem-per-cpu=2000", (8, 16000, {"": 4}), {"": 8}),
        ("-n 100 -c 2", (2, 0, {}), {}),
        ("-n 100 -N 4", (25, 0, {}), {}),
    ],
)
def test_the_least_that_a_node_must_have(line, per_node, total_gpus):
    request = read_request(read(f"#SBATCH {line}")[0])
    assert ((request.cpus, request.mem, request.gpus), request.total_gpus) == (per_node, total_gpus)


@pytest.mark.parametrize(
    ("constraint", "met"),
    {
        "a": True,
        "c": False,
        "a&b": True,
        "a,c": False,
        "c|b": True,
        "[c|a]": True,
        "a|b&c": False,
        "a|(b&c)": True,
    }.items(),
)
def test_constraints(constraint, met):
    assert satisfies({"a", "b"}, constraint) is met


@pytest.mark.parametrize(("array", "code"), [("1,5%1", 0), ("1-5:4", 0), ("1-5:2", None), ("0-1,5", None)])
def test_the_events_of_an_array_show_success_only_once_every_task_has_run(tmp_path, array, code):
    """A job that waits for the array reads these, and so does `ps` once Slurm has forgotten the array."""
    (file := tmp_path / "events").write_text("1 exit 0 task=1:11\n1 exit 0 task=5:10\n")
    assert Events(file, is_own_script=True, task_count=count_tasks(array)).exit_code == code
