"""What the tests of clouds share."""

from pathlib import Path

from support.site import until

# It leaves a result, and ends once the test says so.
WAITS = (
    "name: job\ngpus: 1\nrun: echo begun; echo precious >result.txt; until [ -e /workspace/.go ]; do sleep 0.1; done\n"
)
QUICK = "name: job\ngpus: 1\nrun: echo precious >result.txt\n"


def submit(user, provider, text=QUICK, *flags):
    """Not with --json, which asks for the state, and so would fetch a quick job at once."""
    user.write({"exp.yaml": text})
    folder = user.storage / "runs" / user.hpckit("submit", "-p", provider.name, *flags).stdout.split()[0]
    return {"id": folder.name, "dir": folder, "workdir": folder / "work", "log": folder / "hpckit-job.log"}


def on_its_disk(machine, pattern):
    return until(lambda: list(machine.box.workspace.glob(f"*/{pattern}")), pattern)[0]


def let_it_end(machine):
    (machine.box.workspace / ".go").touch()


def is_at_home(run):
    return Path(run["workdir"], "result.txt").read_text() == "precious\n"


def assert_all_is_well(user, provider, run):
    """No leaked machine, no double rental, and no lost result."""
    assert is_at_home(run)
    assert not provider.rented
    assert provider.most_at_once == 1
    assert not list(user.storage.glob("cloud/open/*.json"))
