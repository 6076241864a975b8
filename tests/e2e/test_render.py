"""The script to commit."""

import re
import shutil

import pytest
from support.site import REPO, need

from hpckit.script.runtime import RUNTIME_LINE

PLAIN = "name: dit\nrun: python train.py\npartition: a800\ngpus: 1\ncpus: 4\nmem: 16G\ntime: 10:00:00\n"
DEMANDING = f"""{PLAIN}nodes: 2
launcher: torchrun
requeue: 3
warn: {{signal: USR1}}
modules: [cuda/12.4]
conda: ml
secrets: HF_TOKEN
vars: {{lr: 1e-4, batch: 64}}
env: {{WANDB_PROJECT: dit}}
setup: ulimit -n 1024
"""
EVERYTHING = """
    name: "it's 50% #1"
    run: [python3, train.py, "${lr}", "$HOME", "`id`", "~/x", "“q” ‘r’", "a\\\\b", "*"]
    vars: {lr: 1e-4, odd: "a $b `c` \\\\ ' \\" ~", tilde: ~/x, braces: "{a,b}"}
    env: {ID: "x-${lr}", PATH: "$HOME/bin:$PATH"}
    secrets: [HF_TOKEN, OTHER]
    modules: [cuda/12.4]
    setup: ulimit -n 1024
    constraint: a800|h100
    sbatch: {mail-type: END, exclusive: true, comment: 'a "b" #c'}
"""


def test_a_plain_job(local):
    local.write({"exp.yaml": PLAIN})
    script = local.hpckit("render").stdout
    assert script == (REPO / "tests/fixtures/plain.sbatch").read_text()
    assert len(script.splitlines()) <= 30


def test_nothing_personal_gets_in(local):
    local.write({"sub/exp.yaml": EVERYTHING + "    venv: ../.venv", ".env": "HF_TOKEN=hf_very_secret"})
    local.commit()
    mine = local.hpckit("render", "sub/exp.yaml").stdout
    assert str(local.root) not in mine
    assert "very_secret" not in mine

    local.write({"config.yaml": "defaults: {account: mine}"}, local.home)
    clone = shutil.copytree(local.project, local.root / "another clone")
    personal = {"HPCKIT_CONFIG": str(local.home / "config.yaml"), "SBATCH_ACCOUNT": "x", "USER": "y", "LANG": "C"}
    assert local.hpckit("render", cwd=clone / "sub", env=personal).stdout == mine


def test_the_name_of_the_clone_does_not_get_in(local):
    local.write({"exp.yaml": "run: echo $HPCKIT_RUN_DIR"})
    local.hpckit("render", "-o", "job.sbatch")
    clone = shutil.copytree(local.project, local.root / "a clone")
    local.hpckit("render", "-o", "job.sbatch", "--check", cwd=clone)
    assert local.sh("SLURM_JOB_ID=7 bash job.sbatch", cwd=clone) == f"{clone}/runs/a clone-7\n"


def test_check_fails_when_the_script_is_stale(local):
    local.write({"exp.yaml": "extends: base.yaml", "base.yaml": PLAIN})
    check = ("render", "-o", "job.sbatch", "--check")
    assert "does not exist" in local.hpckit(*check, code=1).stderr
    local.hpckit(*check[:-1])
    local.hpckit(*check)
    before = (local.project / "job.sbatch").read_bytes()
    local.write({"base.yaml": PLAIN.replace("16G", "32G")})
    assert "+#SBATCH --mem=32G" in local.hpckit(*check, code=1).stderr
    assert (local.project / "job.sbatch").read_bytes() == before
    assert "no place for a bash script" in local.refused("render", "-o", "exp.yaml")


@pytest.mark.parametrize("environment", ["venv: ../.venv", "conda: ml", "conda: ~/envs/ml"])
@pytest.mark.parametrize("command", [["render"], ["submit", "--dry-run"]], ids=lambda words: words[0])
def test_shellcheck_passes(local, command, environment):
    need(shutil.which("shellcheck"), "shellcheck")
    local.write({"sub/exp.yaml": f"{EVERYTHING}    {environment}", ".venv/bin/python": "", ".git/HEAD": ""})
    local.write({"a b/out.pt": bytes(11 * 1024**2)})
    local.write({"sub/train.py": ""})
    local.write({"envs/ml/conda-meta/history": ""}, local.home)
    script = local.hpckit(*command, "sub/exp.yaml", env={"HF_TOKEN": "1", "OTHER": "2"}).stdout
    local.write({"job.sbatch": script.encode()})
    local.call("shellcheck", "job.sbatch")


@pytest.mark.parametrize("start", [".", "sub 5%j"])
def test_a_colleague_runs_it_from_a_fresh_clone_without_hpckit(slurm, colleague, start):
    spec = """
        name: "it's 50%j #1"
        run: cat code.txt; echo "$lr $CUDA_VISIBLE_DEVICES"; touch "$HPCKIT_RUN_DIR/out.pt"
        vars: {lr: 3.10}
        partition: a800
        gpus: 1
    """
    slurm.write({"sub 5%j/exp.yaml": spec, "sub 5%j/code.txt": "code\n"})
    slurm.sh("git init -q .; hpckit render 'sub 5%j/exp.yaml' -o 'sub 5%j/job.sbatch'")
    slurm.commit()
    slurm.sh("git bundle create -q ../code.bundle HEAD")
    colleague.sh(f"! command -v hpckit; git clone -q {slurm.root}/code.bundle .")
    folder = colleague.project / start
    job = colleague.call("sbatch", "--parsable", "--wait", colleague.project / "sub 5%j/job.sbatch", cwd=folder).stdout
    assert (folder / f"slurm-{job.strip()}.out").read_text()[:-2] == "code\n3.10 "
    assert (folder / "runs" / f"it's 50%j #1-{job.strip()}" / "out.pt").exists()


@pytest.mark.parametrize(
    "dotenv",
    [
        b"TOKEN=a=b$c`d",
        b"# TOKEN=no\nMY_TOKEN=no\nTOKEN=earlier\nexport TOKEN='a=b$c`d'  # comment\n",
        b'\xef\xbb\xbfTOKEN = "a=b$c`d"\r\n',
        b'  export\tTOKEN=a=b$c`d  # it\'s "mine"\n',
        "TOKEN=a=b$c`d \r\nOTHER=x\r\n".encode("utf-16"),
        b"OTHER=x\rTOKEN=a=b$c`d\r",
    ],
    ids=range(6),
)
def test_dotenv_means_the_same_with_and_without_hpckit(local, dotenv):
    local.write({"exp.yaml": "secrets: TOKEN\nrun: printenv TOKEN", ".env": dotenv})
    local.hpckit("render", "-o", "job.sbatch")
    assert local.sh("bash job.sbatch") == local.finish()["text"] == "a=b$c`d\n"


def test_shellcheck_passes_with_one_secret(local):
    need(shutil.which("shellcheck"), "shellcheck")
    local.write({"exp.yaml": "run: python train.py\nsecrets: HF_TOKEN"})
    local.sh("hpckit render -o job.sbatch; shellcheck job.sbatch")


@pytest.mark.parametrize("dotenv", [b'TOKEN="one\ntwo"', b"TOKEN='a\\\\b'"])
def test_a_value_that_the_script_cannot_read_stops_it(local, dotenv):
    local.write({"exp.yaml": "secrets: TOKEN\nrun: echo ran", ".env": dotenv})
    assert "Export it instead" in local.call("bash", "-c", "hpckit render | bash", code=1).stderr


def test_a_missing_secret_stops_the_script(local):
    local.write({"exp.yaml": "secrets: TOKEN\nrun: echo ran"})
    local.hpckit("render", "-o", "job.sbatch")
    done = local.call("bash", "job.sbatch", code=1)
    assert (done.stdout, done.stderr) == ("", "TOKEN is not set. Export it, or add it to .env.\n")


@pytest.mark.parametrize("launcher", ["none", "torchrun", "deepspeed", "srun"])
@pytest.mark.parametrize("warning", ["", "warn: {signal: INT}", "requeue: 2\nwarn: {signal: USR1}\nnodes: 2"])
def test_shellcheck_passes_for_long_and_distributed_jobs(local, launcher, warning):
    need(shutil.which("shellcheck"), "shellcheck")
    local.write({"exp.yaml": f"run: python train.py\nlauncher: {launcher}\n{warning}"})
    local.sh("hpckit render -o job.sbatch; shellcheck job.sbatch")


def test_shellcheck_passes_for_a_demanding_grid(local):
    need(shutil.which("shellcheck"), "shellcheck")
    local.write({"exp.yaml": DEMANDING, "train.py": ""})
    local.sh("hpckit render --sweep lr=1,2 -o job.sbatch; shellcheck job.sbatch")


def test_the_users_part_of_a_demanding_job_fits_in_30_lines(local):
    local.write({"exp.yaml": DEMANDING})
    above, line, runtime = local.hpckit("render").stdout.partition(RUNTIME_LINE)
    assert line
    assert len(above.splitlines()) <= 30, above
    for text in ("--mem=16G", "cuda/12.4", "HF_TOKEN", "lr=1e-4", "WANDB_PROJECT=dit", "ulimit -n", "python train.py"):
        assert (text in above, text in runtime) == (True, False)


@pytest.mark.parametrize(
    ("settings", "needed"),
    [
        ("secrets: TOKEN", {"read_secrets", "read_secret"}),
        ("modules: cuda", {"load_modules"}),
        (
            "launcher: srun",
            {"plan_ranks", "launch", "start_nodes", "needs_srun", "node", "srun_node", "rank", "watch_rank"},
        ),
    ],
)
def test_a_script_has_only_the_functions_that_it_needs(local, settings, needed):
    local.write({"exp.yaml": f"run: python train.py\n{settings}"})
    runtime = local.hpckit("render").stdout.partition(RUNTIME_LINE)[2]
    assert set(re.findall(r"(?m)^hpckit_(\w+)\(\)", runtime)) == {*needed, "start"}


def test_the_manuals_script_with_a_runtime_is_the_real_one(local):
    section = (REPO / "docs/how-to/committed-scripts.md").read_text().split("## A script with a runtime part")[1]
    experiment, script = re.findall(r"(?s)```\w+\n(.*?)```", section)[:2]
    local.write({"exp.yaml": experiment})
    assert script.endswith(f"{RUNTIME_LINE}\n")
    assert local.hpckit("render").stdout.startswith(script)


@pytest.mark.parametrize(
    "arguments",
    [["exp.yaml"], ["exp.yaml", "--sweep", "n=1,2"], ["own.sh", "--profiler", "cpu"]],
    ids=["experiment", "sweep", "existing script"],
)
def test_shellcheck_passes_for_each_kind_of_submitted_script(local, arguments):
    need(shutil.which("shellcheck"), "shellcheck")
    experiment = "run: echo $n\nvars: {n: 0}\nsetup: x=1; echo $x\nlauncher: srun\nrequeue: 1\nwarn: {signal: USR1}"
    local.write({"exp.yaml": experiment, "own.sh": "#!/bin/bash\ntrue"})
    scripts = local.hpckit("submit", *arguments, "--dry-run").stdout.split("#!/bin/bash\n")[1:]
    assert len(scripts) == (2 if "--sweep" in arguments else 1)
    for script in scripts:
        local.write({"job.sh": f"#!/bin/bash\n{script}".encode()})
        local.call("shellcheck", "job.sh")


def test_check_ignores_the_runtime_and_sees_every_setting(local):
    check = ("render", "-o", "job.sbatch", "--check")
    local.write({"exp.yaml": DEMANDING})
    above, line, _ = local.hpckit("render").stdout.partition(RUNTIME_LINE)
    local.write({"job.sbatch": f"{above}{line}\necho the runtime of another release\n".encode()})
    local.hpckit(*check)
    changes = {"torchrun": "deepspeed", "requeue: 3": "requeue: 4", "USR1": "INT", "ml": "other", "HF_": "MY_"}
    for old, new in changes.items():
        local.write({"exp.yaml": DEMANDING.replace(old, new)})
        assert "is stale" in local.hpckit(*check, code=1).stderr


def test_check_is_not_misled_by_a_runtime_line_in_the_command(local):
    local.write({"exp.yaml": f"run: |\n  {RUNTIME_LINE}\n  echo one"})
    assert local.sh("hpckit render -o job.sbatch; bash job.sbatch") == "one\n"
    local.sh("sed -i s/one/two/ exp.yaml")
    assert "+echo two" in local.hpckit("render", "-o", "job.sbatch", "--check", code=1).stderr


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("run: '# nothing yet'", ""),
        ("setup: echo a \\\nrun: echo b \\", "a\nb\n"),
        ("setup: declare x=1\nrun: |\n  cat <<END\n  }\n\n  $x {{ y }}\n  END", "}\n\n1 {{ y }}\n"),
        ("setup: declare -r x=1; trap 'echo $x/' EXIT\nrun: 'true'", "1/\n"),
        ("setup: shopt -s extglob\nrun: echo @(exp).yaml", "exp.yaml\n"),
    ],
)
def test_the_users_lines_mean_the_same_above_a_runtime(local, text, said):
    local.write({"exp.yaml": f"secrets: HOME\n{text}"})
    assert local.sh("hpckit render -o job.sbatch; bash job.sbatch") == said


def test_a_launcher_is_not_confused_by_the_shell_options_of_setup(local):
    experiment = r"""
        launcher: srun
        setup: set -au; IFS=$'\n\t'
        run: env | grep ^hpckit_ || exit 3
    """
    local.write({"exp.yaml": experiment})
    local.hpckit("render", "-o", "job.sbatch")
    assert local.call("bash", "job.sbatch", code=3).stdout == "hpckit: rank 0 exited with code 3.\n"


def test_a_script_without_vars_gives_its_arguments_to_a_sourced_file(local):
    local.write({"exp.yaml": "secrets: HOME\nrun: source train.sh", "train.sh": 'echo "$# $2"'})
    assert local.sh("hpckit render -o job.sbatch; bash job.sbatch a 'b c'") == "2 b c\n"


@pytest.mark.parametrize("failure", ["(exit 7)", "f() { (exit 7); }; f", "set +e; false; exit 7"])
def test_an_exit_trap_sees_what_was_declared_after_a_failure(local, failure):
    local.write({"exp.yaml": f"secrets: HOME\nsetup: declare -r x=1; trap 'echo $x/' EXIT\nrun: '{failure}'"})
    local.hpckit("render", "-o", "job.sbatch")
    assert local.call("bash", "job.sbatch", code=7).stdout == "1/\n"
    assert local.ended(local.submit())["text"] == "1/\n"


@pytest.mark.parametrize(("setting", "is_lost"), [("declare -r x=1", True), ("declare -rg x=1", False), ("x=1", False)])
def test_a_variable_that_an_exit_trap_may_lose_gets_a_note(local, setting, is_lost):
    local.write({"exp.yaml": f"secrets: HOME\nsetup: {setting}; trap 'echo $x' EXIT; trap true ERR\nrun: 'false'"})
    assert ("may find $x empty" in local.hpckit("render", "-o", "job.sbatch").stderr) == is_lost
    if not is_lost:
        assert local.call("bash", "job.sbatch", code=1).stdout == "1\n"


def test_a_script_from_an_earlier_release_finds_what_prepare_made(local):
    """Release 0.4 rendered the fixture from this experiment."""
    experiment = 'name: old\nvars: {lr: 1, split: a}\nprepare: echo "$split" >made\nrun: echo "$lr $(cat made)"'
    local.write({"exp.yaml": f"{experiment}\nrequeue: 1"})
    script = REPO / "tests/fixtures/earlier-release.sbatch"
    assert "hpckit prepare exp.yaml" in local.call("bash", script, code=1).stderr
    local.hpckit("prepare")
    assert local.call("bash", script).stdout.endswith("\n1 a\n")


def test_a_model_gives_the_prepared_file_the_name_that_release_0_4_gave_it(local):
    local.write({"exp.yaml": 'name: old\nvars: {size: 7b}\nmodels: ["lab/m-${size}"]\nrun: x'})
    assert "=.hpckit/20a7e57eda8e83b4.sh" in local.hpckit("render").stdout


def test_each_task_of_a_grid_has_its_own_outputs(slurm):
    script = "cat data/x code.txt ckpt.pt 2>/dev/null || true; "
    script += 'echo "$lr" | tee ckpt.pt logs/a data/x data/new >>shared/all'
    slurm.write({"sub/exp.yaml": f"run: {script}\ninputs: [shared]", "sub/code.txt": "code\n", "sub/shared/all": ""})
    slurm.write(
        {".gitignore": "data/\n*.pt\nlogs/\n", "sub/data/x": "data\n", "sub/logs/a": "", "sub/ckpt.pt": "old\n"}
    )
    slurm.sh("git init -q; hpckit render sub/exp.yaml --sweep lr=1e-3,1e-2 -o job.sbatch; shellcheck job.sbatch")
    slurm.commit()
    slurm.call("sbatch", "--wait", "job.sbatch", env={"PATH": "/usr/bin:/bin"})
    trees = list(slurm.project.glob("runs/*/work/sub"))
    for name in ("ckpt.pt", "logs/a", "data/x", "data/new"):
        assert sorted((tree / name).read_text() for tree in trees) == ["1e-2\n", "1e-3\n"]
    assert [log.read_text() for log in slurm.project.glob("slurm-*.out")] == ["data\ncode\n"] * 2
    assert slurm.sh("cd sub; cat ckpt.pt data/* logs/a; sort shared/all") == "old\ndata\n1e-2\n1e-3\n"
    assert not list(slurm.project.glob("runs/*/work/runs"))


def test_a_grid_without_git_gets_what_prepare_made(local):
    local.write(
        {"exp.yaml": 'prepare: mkdir -p cache; echo made >cache/x\nrun: cat cache/x; echo "$n" >out\noutputs: out'}
    )
    local.sh("hpckit render --sweep n=1,2 -o job.sh; shellcheck job.sh; hpckit prepare")
    assert local.sh("for n in 0 1; do SLURM_ARRAY_TASK_ID=$n bash job.sh; done") == "made\nmade\n"
    assert sorted(path.read_text() for path in local.project.glob("**/out")) == ["1\n", "2\n"]


@pytest.mark.parametrize("settings", ["", "requeue: 1"])
def test_vars_are_set_by_arguments_and_by_export_but_not_by_the_shell(slurm, settings):
    slurm.write(
        {"exp.yaml": f'run: echo "<$lr $model $TAG>"\nvars: {{lr: 1, model: a}}\nenv: {{TAG: $lr}}\n{settings}'}
    )
    slurm.sh("hpckit render -o job.sbatch; shellcheck job.sbatch")

    def said(*words, code=0):
        slurm.call("sbatch", "--wait", "-o", "log", "--open-mode=truncate", *words, env={"lr": "stray"}, code=code)
        return (slurm.project / "log").read_text()

    assert "<1 a 1>" in said("job.sbatch")
    assert "<1e-3 a $(b) 1e-3>" in said("job.sbatch", "lr=1e-3", "model=a $(b)")
    assert "<1 b 1>" in said("--export=ALL,model=b", "job.sbatch")
    assert "'modle=b' sets no var" in said("job.sbatch", "modle=b", code=2)
    if not settings:
        slurm.write({"exp.yaml": "run: echo\nargs: hydra\nvars: {optim.lr: 1, +x: 1}"})
        slurm.hpckit("render", "-o", "job.sbatch")
        assert said("--export=ALL,optim.lr=2", "job.sbatch", "+x=a=b") == "optim.lr=2 +x=a=b\n"
        assert "'optim.wd=2' sets no var" in said("--export=ALL,optim.wd=2", "job.sbatch", code=2)


def test_a_script_of_the_users_own_is_not_lost(local):
    local.write({"exp.yaml": "run: x\nprepare: y", "job.sbatch": "#!/bin/bash\nmine"})
    said = local.hpckit("render", "-o", "job.sbatch").stderr
    assert "now in job.sbatch.orig" in said
    assert "needs `hpckit prepare exp.yaml` once" in said
    local.hpckit("render", "-o", "job.sbatch")
    assert [file.read_text() for file in local.project.glob("*.orig*")] == ["#!/bin/bash\nmine"]
    assert "Submitting exp.yaml sees to them" in local.hpckit("submit", "--dry-run", "job.sbatch").stderr


@pytest.mark.parametrize(
    ("settings", "seen"),
    [
        ("inputs: [link/sub/a]", "link"),
        ("outputs: [link/sub]", "data"),
        ("inputs: [data/sub/a, data]", "data"),
        ("outputs: [data/sub]", "link"),
        ("inputs: [link]\noutputs: [link/sub]", "data"),
    ],
)
def test_a_task_removes_nothing_through_a_link(local, settings, seen):
    local.write({"exp.yaml": f"run: cat {seen}/sub/a\n{settings}", "data/sub/a": "mine", "../scratch/sub/a": "mine"})
    local.sh("ln -s ../scratch link; git init -q; hpckit render --sweep n=1,2 -o job.sh")
    if "outputs: [data" in settings:
        local.sh("cd data; seq 20001 | xargs touch")
        refusal = local.call("bash", "job.sh", code=1, env={"SLURM_ARRAY_TASK_ID": "0"}).stderr
        assert "data has more than 20,000 files" in refusal
        local.sh("printf '\\ninputs: [data]' >>exp.yaml; hpckit render --sweep n=1,2 -o job.sh")
    assert local.sh("SLURM_ARRAY_TASK_ID=0 bash job.sh; cat data/sub/a link/sub/a") == "mine" * 3


def test_a_task_has_its_own_small_files_beside_large_data_and_behind_a_link(local):
    script = "wc -c <data/big; echo new | tee 'data/a b' link/a link/b"
    local.write({"exp.yaml": f"run: {script}", "data/a b": "old", "../scratch/a": "old"})
    local.sh("truncate -s 300M data/big; ln -s ../scratch link; hpckit render --sweep n=1,2 -o job.sh")
    assert local.sh("SLURM_ARRAY_TASK_ID=0 bash job.sh; cat data/a* link/*") == "314572800\nnew\noldold"


def test_a_task_cannot_write_to_large_data_or_through_a_link_into_the_clone(slurm):
    script = "for f in data/big whole-path/a; do echo new >$f || echo refused; done; stat -Lc '%s %i' data/big"
    slurm.write({"exp.yaml": f"run: {script}", "real/a": "old", "data/sub/small": ""})
    slurm.sh("truncate -s 300M data/big; ln -s $PWD/real whole-path; hpckit render --sweep n=1,2 -o job.sh")
    first, second = (slurm.sh(f"SLURM_ARRAY_TASK_ID={task} bash job.sh") for task in (0, 1))
    assert first == second  # They share one copy.
    assert first.startswith("refused\n314572800 ")
    assert slurm.sh("cat real/a runs/*/work/real/a; wc -c <data/big") == "oldnew\nnew\n314572800\n"
    slurm.sh("truncate -s 5G data/big")
    assert "Make that data read-only" in slurm.hpckit("render", "--sweep", "n=1,2").stderr
    slurm.sh("mkdir ../scratch; mv data/big ../scratch; ln -s ../../scratch data/linked; ln -s linked/big data/big")
    advice = slurm.call("bash", "job.sh", code=1).stderr.partition("read-only with: ")[2]
    assert slurm.sh(f"{advice}bash job.sh; chmod -R u+w data ../scratch").startswith("refused\n5368709120 ")


def test_a_task_has_a_repository_of_its_own(local):
    asks = "git rev-parse --show-toplevel HEAD; git -C lib rev-parse HEAD; git status -s; git remote get-url origin"
    local.write({"exp.yaml": f"run: {asks}; git tag mine\noutputs: out", "out": "", "a": "", "lib/b": ""})
    local.write({".gitignore": "runs"})
    local.sh("cd lib; git init -q; git add b; git commit -qm lib; cd ..; git init -q")
    local.sh("hpckit render --sweep n=1,2 -o job.sh")
    local.commit()
    commits = local.sh("git rev-parse HEAD; git -C lib rev-parse HEAD")
    local.sh("echo edited >a; git remote add origin https://me:token@example.org/a.git")
    said = local.sh("bash job.sh; git tag")
    (tree,) = local.project.glob("runs/*/work")
    assert said == f"{tree}\n{commits} M a\nhttps://example.org/a.git\n"


def test_a_command_that_takes_arguments_gets_them_beside_the_vars(local):
    local.write({"exp.yaml": 'run: echo "$lr" "$@"\nvars: {lr: 1}'})
    local.sh("hpckit render -o job.sh; shellcheck job.sh")
    assert local.sh("bash job.sh --epochs 3 other=4 lr=2 lr") == "2 --epochs 3 other=4 lr=2 lr\n"


@pytest.mark.parametrize(
    ("package", "name", "text"),
    [
        ("src/pkg", "pkg.pth", "CLONE/src"),
        ("pkg", "__editable___pkg_finder.py", "MAPPING: dict = {'pkg': 'CLONE/pkg'}"),
    ],
)
def test_a_task_imports_its_own_copy_of_an_editable_install(local, package, name, text):
    local.write({f"{package}/__init__.py": "print(__file__)", "bin/a.py": "import pkg"})
    local.write({"exp.yaml": "venv: .venv\nrun: python bin/a.py"})
    local.sh("python -m venv --without-pip .venv; hpckit render --sweep n=1,2 -o job.sh; shellcheck job.sh")
    (packages,) = local.project.glob(".venv/lib/*/site-packages")
    (packages / name).write_text(text.replace("CLONE", str(local.project)) + "\n")
    assert local.sh("SLURM_ARRAY_TASK_ID=0 bash job.sh").endswith(f"/work/{package}/__init__.py\n")
