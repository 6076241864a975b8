"""`notify`, with real Apprise and a server on loopback."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from support.notices import TOKEN
from support.site import until


def test_a_failure_comes_with_its_cause_and_no_secret_is_stored(site, inbox):
    site.env["KEY"] = "theValueOfTheKey"
    program = "import os; print('loss 0.25'); raise KeyError(os.environ['KEY'])"
    command = "git status --porcelain; python t.py"
    site.write({"t.py": program, "exp.yaml": f"run: {command}\nsecrets: [KEY]\nmetric: loss\nnotify: {inbox.url}"})
    site.write({"other.yaml": f"notify:\n  to:\n  - {inbox.url}/other"})
    site.commit()
    said = site.hpckit("submit", "--hold", "--json").stderr
    (run,) = site.json("ps")
    site.sh("echo ' # edited' >>exp.yaml")
    site.hpckit("release", run["id"])
    (notice,) = inbox.all_of(run)
    assert notice.startswith(f"{run['id']}: FAILED\n")
    assert "KeyError: '$KEY'\nloss is 0.25." in notice
    assert Path(run["log"]).read_text().startswith("loss")
    assert TOKEN not in said + site.hpckit("show", "--json").stdout
    assert site.call("grep", "-rl", TOKEN, site.storage, code=1).stdout == ""
    assert len(inbox.all_of(*site.json("rerun"))) == 2


def test_a_key_that_is_not_declared_is_masked_too(local, inbox):
    local.write(
        {".env": "OPENAI_API_KEY=sk-a1B2c3D4e5F6\nMODEL=distilgpt2", "t.sh": "echo $SHELLS_TOKEN; cat .env; exit 1"}
    )
    local.write({"exp.yaml": f"run: bash t.sh\nnotify: {inbox.url}"})
    (notice,) = inbox.all_of(local.submit(env={"SHELLS_TOKEN": "z9Y8x7W6v5U4"}))
    assert "| ***\n| OPENAI_API_KEY=***\n| MODEL=distilgpt2" in notice


def test_a_sweep_and_a_pipeline_send_one_notice_each(local, inbox):
    local.write(
        {".env": f"URL={inbox.url}", "exp.yaml": "notify: $URL\nmetric: {name: loss, goal: min}\nrun: echo loss $x"}
    )
    local.write(
        {"steps.yaml": "notify: ${URL}\nrun: 'true'\nsteps: {a: {}, b: {run: exit 3, after: a}, c: {after: b}}"}
    )
    (notice,) = inbox.all_of(local.submit("--sweep", "x=3,1,2"))
    assert "loss is 1 in the best trial, project-1.1, with x=1." in notice
    _, notice = inbox.all_of(local.submit("steps.yaml"))
    assert "steps-1.b failed" in notice


def test_a_job_that_never_runs_is_reported(slurm, inbox):
    slurm.write({"exp.yaml": "run: 'true'\nnotify: {to: $URL, on: [fail]}"})
    run = slurm.submit("--hold", env={"URL": inbox.url})
    slurm.call("scancel", *run["job_ids"])
    assert "was cancelled by researcher" in inbox.all_of(run)[0]
    assert len(inbox.all_of(slurm.submit(env={"URL": inbox.url}))) == 1


def test_a_notice_that_fails_is_tried_again_and_changes_nothing(local, inbox):
    inbox.refusals = 2
    local.write({"exp.yaml": "run: echo fine $URL; cat .env\nnotify: $URL", ".env": f"URL={inbox.url}\nA=1"})
    run = local.finish(env={"URL": inbox.url})
    assert (run["text"], len(inbox.all_of(run))) == ("fine\nA=1\n", 1)


def test_ps_starts_a_notifier_that_has_died(local, inbox):
    local.write({"exp.yaml": f"run: echo $KEY; exit 1\nsecrets: [KEY]\nnotify: {inbox.url}"})
    run = local.submit("--hold", env={"KEY": "known-only-to-the-submit"})
    notices = f"{run['dir']}/hpckit-notices"
    (notifier,) = {os.getpgid(p.pid) for p in psutil.process_iter(["cmdline"]) if notices in (p.info["cmdline"] or ())}
    os.killpg(notifier, signal.SIGKILL)
    local.hpckit("release", run["id"])
    local.ended(run)
    os.utime(notices, (1, 1))
    local.hpckit("ps")
    assert inbox.all_of(run) == ["project-1: FAILED\nproject-1 is FAILED.\nTry: hpckit why project-1"]


def test_a_laptop_sends_the_variable_along(lab):
    lab.write({"exp.yaml": "run: 'true'\nnotify: $URL"})
    assert "URL is not set" in lab.refused("submit", "--dry-run")
    assert "neither a URL" in lab.refused("submit", "--dry-run", env={"URL": "x"})


def test_mail_goes_through_slurm(slurm):
    slurm.write({"exp.yaml": "run: 'true'\nrecover: true\nnotify: [ada@example.org, bo@example.org]"})
    assert "no mail reports a hang" in slurm.hpckit("submit", "--hold").stderr
    job = slurm.sh(f"scontrol show job {slurm.json('ps')[0]['job_ids'][0]}")
    assert "MailUser=ada@example.org,bo@example.org MailType=END,FAIL,REQUEUE" in job


def test_mail_goes_through_sendmail_without_slurm(local):
    local.wrap("sendmail", f"cat >{local.home}/draft; mv {local.home}/draft {local.home}/mail")
    local.write({"exp.yaml": "run: exit 3\nnotify: ada@example.org"})
    local.submit()
    until((local.home / "mail").exists)
    assert "To: ada@example.org\nSubject: project-1: FAILED" in (local.home / "mail").read_text()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("nosuch://s3cret", "Apprise does not understand"),
        ("hooks.example.org/s3cret", "expected a mail address"),
        ("slack://$TOKEN/s3cret", "Put the whole URL"),
        ("$UNSET", "UNSET is not set"),
        ("{to: a@b.org, on: [crash]}", "is not an event"),
        ("{on: fail}", "`to` is missing"),
    ],
)
def test_mistakes(local, value, message):
    local.write({"exp.yaml": f"run: 'true'\nnotify: {value}"})
    refusal = local.refused("submit")
    assert "exp.yaml:2: " in refusal
    assert message in refusal
    assert "s3cret" not in refusal
