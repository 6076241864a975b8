"""`results`, with the real huggingface_hub client and a Hub on loopback."""

import gzip
import json
import os
from pathlib import Path

import pytest
from support.server import TOKEN
from support.site import Site, until

REPO = "datasets/ada/results"
WEIGHTS = "head -c 300000 /dev/urandom >model.pt; ln -s model.pt last.pt; echo step:1 loss:0.5"


def use_hub(site, server):
    site.env |= {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN, "HF_REPO": "ada/results"}
    return site


@pytest.fixture
def here(local, server):
    return use_hub(local, server)


@pytest.fixture
def elsewhere(tmp_path_factory, server):
    """Another machine, with no runs."""
    return use_hub(Site(tmp_path_factory.mktemp("elsewhere")), server)


def on_the_hub(server):
    return {path.split("/", 2)[2]: data for path, data in server.head(REPO).items() if path.startswith("runs/")}


def test_push_then_pull_on_another_machine(here, elsewhere, server):
    here.write({"exp.yaml": f"name: dit\nrun: {WEIGHTS}\nmetric: loss", "code.py": ""})
    here.finish()
    run = here.finish()
    assert here.json("results", "push")["id"] == "dit-2"
    assert server.private == {REPO}
    files = on_the_hub(server)
    own = {
        f"hpckit-{name}"
        for name in ("job.log", "job.sh", "run.json", "experiment.yaml", "metrics.json", "results.json")
    }
    assert {name for name in files if "usage" not in name} == own | {"README.md", "work/model.pt"}
    assert b"loss: 0.5" in files["README.md"]
    assert json.loads(files["hpckit-metrics.json"]) == {"loss": [[1, 0.5]]}
    assert [(row["id"], row["hub"]) for row in here.json("results", "list")] == [("dit-1", None), ("dit-2", "pushed")]
    pulled = elsewhere.json("results", "pull", "dit")
    assert (pulled["from"], pulled["folder"]) == ("hub", str(elsewhere.project / "results/dit-2"))
    assert Path(pulled["folder"], "work/last.pt").read_bytes() == Path(run["workdir"], "model.pt").read_bytes()
    assert elsewhere.json("results", "pull", "dit")["fetched"] == 0
    assert here.json("results", "pull", "dit")["from"] == "local"
    assert here.json("results", "pull", "dit", "--from", "hub")["kept"] == []
    assert "If it is private" in elsewhere.refused("results", "pull", "dit", env={"HF_TOKEN": None})


def test_no_secret_is_uploaded(here, server):
    run = 'echo "key $KEY $HF_TOKEN $OTHER_API_KEY"; env >env.txt; echo $KEY >.env; touch id_rsa fine'
    here.write({"exp.yaml": f"run: '{run}'\nsecrets: [KEY]", ".env": "KEY=declared-secret"})
    here.env["OTHER_API_KEY"] = "undeclared-secret"
    here.finish()
    assert here.json("results", "push", code=1)["left_out"] == ["work/env.txt", "work/id_rsa"]
    assert on_the_hub(server)["hpckit-job.log"] == b"key [secret] [secret] [secret]\n"
    everything = b"".join(data for files in server.commits.values() for data in files.values())
    assert b"declared-secret" not in everything
    assert TOKEN.encode() not in everything
    pulled = here.json("results", "pull")["folder"]
    assert here.json("results", "push", pulled, code=1)["left_out"] == ["work/env.txt", "work/id_rsa"]
    assert len(here.json("results", "list")) == 1
    assert b"declared-secret" not in b"".join(server.head(REPO).values())
    (here.project / ".env").unlink()
    assert "KEY is not set" in here.refused("results", "push")


def test_a_pipeline_is_pushed_whole_and_without_the_secrets_of_any_step(here, server):
    steps = "{a: {run: touch one}, b: {after: a, run: echo $KEY; touch two, secrets: [KEY]}}"
    here.write({"exp.yaml": f"steps: {steps}"})
    here.env["KEY"] = "declared-secret"
    here.hpckit("submit", "--wait")
    here.hpckit("results", "push")
    assert {"steps/a/work/one", "steps/b/work/two"} <= on_the_hub(server).keys()
    assert on_the_hub(server)["steps/b/hpckit-job.log"] == b"[secret]\n"
    here.hpckit("results", "push", here.json("results", "pull")["folder"])
    assert b"declared-secret" not in b"".join(data for files in server.commits.values() for data in files.values())


def test_what_only_looks_like_a_secret_and_paths_that_the_hub_refuses(here, server):
    run = "echo AWS_SECRET_ACCESS_KEY=wJalr0123456789 pg://u:hunter2@db $MY_API_KEY"
    run += "; mkdir .cache; touch .cache/x $'\\xff'"
    here.write({"exp.yaml": f"run: {run}\nvars: {{DB_PASSWORD: correct-horse}}"})
    here.finish(env={"MY_API_KEY": "only-at-submit"})
    assert "MY_API_KEY is not set" in here.refused("results", "push")
    said = here.hpckit("results", "push", env={"MY_API_KEY": "only-at-submit"}, code=1).stderr
    assert "work/.cache/x: the Hub takes no such path" in said
    everything = b"".join(server.head(REPO).values())
    assert not [word for word in (b"wJalr", b"hunter2", b"only-at", b"correct-horse") if word in everything]


def test_ordinary_words_drop_nothing_and_a_dotenv_value_is_found(here, server):
    run = 'printf "\\0$METRIC_KEY $EOS_TOKEN resnet50" >last.ckpt; echo step,$METRIC_KEY >metrics.csv'
    settings = {"run": run, "vars": {"METRIC_KEY": "val_loss", "EOS_TOKEN": "<|endoftext|>"}}
    here.write({"exp.yaml": json.dumps(settings), ".env": "MODEL=resnet50\nDB=a-private-value"})
    workdir = Path(here.finish()["workdir"])
    assert here.json("results", "push")["left_out"] == []
    assert on_the_hub(server)["work/last.ckpt"] == b"\0val_loss <|endoftext|> resnet50"
    assert on_the_hub(server)["work/metrics.csv"] == b"step,val_loss\n"
    here.write({"env.json": '{"DB": "a-private-value"}', "notes.gz": gzip.compress(TOKEN.encode())}, workdir)
    here.write({"packed.7z": b"7z\xbc\xaf\x27\x1c"}, workdir)
    assert here.json("results", "push", code=1)["left_out"] == ["work/env.json", "work/notes.gz", "work/packed.7z"]


def test_a_push_that_omits_a_file_is_incomplete_everywhere_until_it_is_mended(here, elsewhere, server):
    here.write({"exp.yaml": "name: dit\nrun: echo 1 >out; echo $HF_TOKEN >leak\nresults: {push: true}"})
    run = here.submit()
    here.logged(run, "work/leak: it holds a secret")
    assert here.ended(run)["push"] != "pushed"
    assert [row["hub"] for row in elsewhere.json("results", "list")] == ["incomplete"]
    assert "work/leak: it holds a secret" in elsewhere.hpckit("results", "pull", "dit", code=1).stderr
    folder = elsewhere.project / "results/dit-1"
    assert (folder / "work/out").read_text() == "1\n"
    assert (folder / "work/out").stat().st_mode & 0o077 == 0  # the repository is private

    Path(run["workdir"], "leak").write_text("mended")
    server.refusals += [("/commit/", 429, {"RateLimit": '"api";r=0;t=0'}), ("/commit/", 503, {})]
    assert "hpckit waits 1 s" in here.hpckit("results", "push").stderr
    assert (here.show(run)["push"], server.refusals) == ("pushed", [])
    assert [row["hub"] for row in elsewhere.json("results", "list")] == ["pushed"]
    assert elsewhere.json("results", "pull", "dit")["left_out"] == []
    assert not (folder / "PULL-INCOMPLETE").exists()


def test_a_public_repository_must_be_asked_for(here, server):
    server.push(REPO, {"README.md": ""})
    here.write({"exp.yaml": "run: touch out\nresults: {push: ada/results}", "open.yaml": "run: touch out"})
    assert "ada/results is public" in here.refused("submit")
    here.finish("open.yaml")
    assert "Pass --public" in here.refused("results", "push")
    assert list(server.head(REPO)) == ["README.md"]
    here.hpckit("results", "push", "--public")
    assert "work/out" in on_the_hub(server)
    here.write({"exp.yaml": "run: touch out\nresults: {push: ada/results, private: false}"})
    assert here.finish()["push"] == "pushed"


def test_a_pull_takes_what_it_can_and_names_the_rest(slurm):
    script = """
        echo 1 | tee m.tmp .env.json $HPCKIT_RUN_DIR/m.tmp new.txt src/made shut-file
        ln -sfn new.txt latest; ln -sfn /etc/hostname other
        mkdir shut out; touch shut/x out/pyvenv.cfg out/beside-a-venv; chmod 000 shut src shut-file
    """
    slurm.write({"go.sh": script, "old.txt": "", "src/a.py": ""})
    slurm.sh("ln -s old.txt latest; ln -s old.txt other")
    run = slurm.finish("-p", "local", "--", "bash", "go.sh")
    done = slurm.hpckit("results", "pull", "--json", code=1)
    pulled = json.loads(done.stdout)
    assert pulled["left_out"] == ["work/other", "work/shut", "work/shut-file", "work/src"]
    assert "work/shut: it cannot be read (Permission denied)" in done.stderr
    assert "work/other: it is a link to /etc/hostname" in Path(pulled["folder"], "PULL-INCOMPLETE").read_text()
    files = "m.tmp work/m.tmp work/.env.json work/latest work/out/beside-a-venv"
    assert slurm.sh(f"cat {files}", cwd=pulled["folder"]) == "1\n" * 4
    slurm.sh("chmod 700 shut src shut-file; rm other", cwd=run["workdir"])
    slurm.hpckit("results", "pull")
    assert slurm.sh("cat work/src/made work/shut/x; test ! -e PULL-INCOMPLETE", cwd=pulled["folder"]) == "1\n"


def test_a_pulled_file_is_no_more_readable_than_its_original(slurm, colleague):
    run = slurm.finish("-p", "local", "--", "mkdir -m 700 shut; echo 1 | tee open own shut/x; chmod 600 own")

    def readable(folder):
        slurm.hpckit("results", "pull", "-o", folder)
        return colleague.sh(f"cd {slurm.project}/{folder}/work; grep -ls 1 open own shut/x || true").split()

    assert readable("from-private-storage") == []
    slurm.sh(f"chmod 755 {slurm.storage} {slurm.storage}/runs {run['dir']} {run['workdir']}")
    assert readable("from-open-storage") == ["open"]


def test_transfers_that_break_off_go_on(here, elsewhere, server):
    run = here.finish("-n", "dit", "--", WEIGHTS)
    server.commits_left = 2
    here.hpckit("results", "push", code=2)
    assert [row["hub"] for row in elsewhere.json("results", "list")] == ["incomplete"]
    assert "is not complete" in elsewhere.hpckit("results", "pull", "dit", code=1).stderr
    server.commits_left = 9
    here.hpckit("results", "push")
    assert server.uploads.count(300000) == 1

    server.stall, folder = "model.pt", elsewhere.project / "results/dit-1"
    pull = elsewhere.start("hpckit", "results", "pull", "dit")
    until(lambda: server.stalled.is_set() and any(path.stat().st_size for path in folder.glob(".hpckit/incoming/.*")))
    pull.kill()
    pull.wait()
    assert {path.name for path in folder.glob("[!.]*")} == {"PULL-INCOMPLETE"}
    server.stall = None
    elsewhere.hpckit("results", "pull", "dit")
    assert any(path.endswith("model.pt") and asked for path, asked in server.requests)
    assert (folder / "work/model.pt").read_bytes() == Path(run["workdir"], "model.pt").read_bytes()
    assert not (folder / "PULL-INCOMPLETE").exists()


def test_a_pull_stays_inside_its_folder(here, elsewhere, server):
    here.write({"plots/a.txt": "a"})
    assert here.json("results", "push", "plots", "--public")["files"] == 1
    assert not server.private
    files = dict(server.head(REPO))
    name = next(path for path in files if path.endswith("hpckit-results.json"))
    manifest = json.loads(files[name])
    (good,) = manifest["files"]
    manifest["files"] += [
        good | {"path": path} for path in ("../out", str(elsewhere.root / "out"), ".git/config", "own/x")
    ]
    manifest["files"] += [good | {"path": "link", "link": "../.."}]
    server.push(REPO, files | {name: json.dumps(manifest)})
    elsewhere.sh("mkdir -p results/plots; ln -s ~ results/plots/own")
    assert "would lead out" in elsewhere.hpckit("results", "pull", "plots", code=1).stderr
    assert sorted(os.listdir(elsewhere.project / "results/plots")) == [".hpckit", "PULL-INCOMPLETE", "a.txt", "own"]
    assert not [*elsewhere.root.rglob("out"), *elsewhere.home.glob("x")]


def test_a_job_with_internet_pushes_by_itself(here, server):
    here.write({"exp.yaml": f"run: {WEIGHTS}; exit 3\nresults: {{push: true}}"})
    assert "needs a token" in here.refused("submit", env={"HF_TOKEN": None})
    assert "cannot push" in here.refused("render")
    run = here.submit()
    here.logged(run, "hpckit: the results are at")
    assert json.loads(on_the_hub(server)["hpckit-results.json"])["state"] == "FAILED"
    assert (here.ended(run)["exit_code"], here.show(run)["push"]) == (3, "pushed")


@pytest.mark.parametrize("command", [["wait"], ["results", "pull"]], ids=" ".join)
def test_one_without_is_pushed_from_the_login_node(slurm, server, command):
    use_hub(slurm, server).write({"exp.yaml": f"run: {WEIGHTS}\nresults: {{push: ada/results}}"})
    run = slurm.submit()
    until(lambda: "not pushed yet" in slurm.hpckit("ps").stdout)
    assert "this node cannot reach the Hub" in Path(run["log"]).read_text()
    assert "is at http" in slurm.hpckit(*command).stderr
    assert "work/model.pt" in on_the_hub(server)
    assert [(row["state"], row["push"]) for row in slurm.json("ps")] == [("COMPLETED", "pushed")]


def test_a_trial_that_is_rerun_pushes_like_its_sweep(local, server):
    local.env |= {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": TOKEN}
    local.write({"exp.yaml": "run: echo $x\nresults: {push: ada/r}\nsweep: {params: {x: [1]}}"})
    local.finish()
    assert local.json("rerun", "project-1.0", "--wait")[0]["push"] == "pushed"
