"""Generated values, with real Slurm as the judge. The seed is fixed, in conftest.py."""

import json

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hpckit.slurm.records import expand_hosts

each_on_one_site = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
awkward = st.text(st.sampled_from("ab $`'\"\\!#%*?~{}[]()<>|&;=,:-é漢"), min_size=1, max_size=10)
hosts = st.builds(
    "{0}{1:0{2}d}".format, st.sampled_from(["n", "gpu-", "r1c", "a.b-"]), st.integers(0, 120), st.integers(1, 3)
)


@each_on_one_site
@given(st.lists(hosts, min_size=1, max_size=40, unique=True))
def test_a_host_list_that_slurm_has_packed(slurm, names):
    packed = slurm.call("scontrol", "show", "hostlist", ",".join(names)).stdout.strip()
    assert expand_hosts(packed) == names


@settings(each_on_one_site, max_examples=15)
@given(
    st.integers(1, 3 * 24 * 60), st.integers(257, 60_000), st.integers(1, 4), awkward.filter(lambda t: t == t.strip())
)
def test_sbatch_gets_what_was_typed(slurm, minutes, megabytes, gpus, comment):
    keys = {"time": f"{minutes // 60}h{minutes % 60}m", "mem": f"{megabytes}M", "gpus": f"a800:{gpus}"}
    text = json.dumps({"run": "x", "partition": "a800", "sbatch": {"comment": comment}, **keys}, ensure_ascii=False)
    slurm.write({"exp.yaml": text})
    run = slurm.submit("--hold")
    hours = f"{minutes // 60 % 24}:{minutes % 60:02}:00"
    limit = f"{minutes // 1440}-{hours:0>8}" if minutes >= 1440 else hours if minutes >= 60 else f"{minutes}:00"
    assert slurm.job_field(run, "TimeLimit") == limit
    assert slurm.job_field(run, "MinMemory") == (f"{megabytes}M" if megabytes % 1024 else f"{megabytes // 1024}G")
    assert slurm.job_field(run, "tres-per-node").endswith(f"gpu:a800:{gpus}")
    assert slurm.job_field(run, "Comment") == comment


@settings(each_on_one_site, max_examples=3)
@given(st.lists(awkward, min_size=40, max_size=40))
def test_words_and_vars_reach_a_job_as_typed(slurm, words):
    command = ["bash", "-c", 'printf "%s\\n" "$@"; for n in {0..39}; do printenv v$n; done', "-", *words]
    variables = {f"v{index}": word for index, word in enumerate(words)}
    slurm.write({"exp.yaml": json.dumps({"run": command, "vars": variables}, ensure_ascii=False)})
    assert slurm.finish()["text"].splitlines() == words * 2
