"""The manual agrees with the code."""

import re

import pytest
from support.site import REPO

from hpckit.advice import failure, reasons
from hpckit.cli.main import COMMANDS
from hpckit.script.directives import as_directives, options_for
from hpckit.spec.config import load_config, site_settings
from hpckit.spec.load import Overrides, load_file
from hpckit.spec.problems import Problems
from hpckit.spec.settings import KEYS

PAGES = [REPO / "README.md", *sorted((REPO / "docs").glob("*.md"))]


def first_column(page, heading):
    section = (REPO / "docs" / page).read_text().split(heading)[1].split("\n## ")[0]
    return set(re.findall(r"(?m)^\| `(\w+)", section))


def test_every_key_and_command_is_listed():
    assert first_column("experiment-file.md", "## Keys") == set(KEYS)
    assert first_column("commands.md", "# Commands") == set(COMMANDS)


@pytest.mark.parametrize("page", ["README.md", "docs/experiment-file.md"])
def test_the_example_experiment_loads(page, tmp_path):
    (example,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPO / page).read_text())
    (tmp_path / "exp.yaml").write_text(example)
    problems = Problems()
    assert load_file(tmp_path / "exp.yaml", Overrides(), problems)[0].name == "dit"
    problems.raise_if_any()


def test_the_example_script_is_the_real_one():
    assert (REPO / "tests/fixtures/plain.sbatch").read_text() in (REPO / "docs/committed-scripts.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        assert not anchor or anchor in [heading.lower().replace(" ", "-").replace("`", "") for heading in headings]


def test_every_cause_is_listed():
    source = "".join(
        (REPO / "hpckit" / name).read_text() for name in ("advice/ended.py", "advice/sweeps.py", "api/explaining.py")
    )
    causes = {cause for _, cause, _ in reasons._FAMILIES} | {cause for cause, _ in failure._SIGNATURES}
    causes |= set(re.findall(r'(?:Explanation\(\s*|return )"(\w+)",', source)) | {"waiting", "nccl_timeout"}
    causes |= set(re.findall(r'cause, what = "(\w+)"', source))
    causes |= set(re.findall(r'\(\s*"(\w+)",', (REPO / "hpckit/advice/rented.py").read_text()))
    cells = re.findall(r"(?m)^\| (`.*?) \|", (REPO / "docs/why.md").read_text())
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == causes


@pytest.mark.parametrize(
    ("number", "directives"),
    list(
        enumerate(
            [
                "--partition=p --account=MY-ALLOCATION --nodes=1 --ntasks=1",
                "--partition=p --account=def-my-lab --gpus-per-node=2",
                "--account=m0000 --qos=regular --constraint=gpu --gpus-per-node=2 --mem=1G",
            ]
        )
    ),
)
def test_the_sites_examples(number, directives, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(
        re.findall(r"(?s)```yaml\n(.*?)```", (REPO / "docs/sites.md").read_text())[number]
    )
    (tmp_path / "exp.yaml").write_text("run: x\npartition: p\ngpus: 2\nmem: 1G")
    monkeypatch.setenv("HPCKIT_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("SCRATCH", "/scratch")
    problems = Problems()
    config = load_config(problems)
    experiment, _ = load_file(tmp_path / "exp.yaml", Overrides(), problems, config.defaults)
    options = options_for(experiment, site_settings(config.defaults, tmp_path, problems))
    problems.raise_if_any()
    assert " ".join(as_directives(options)) == f"{directives} --no-requeue"


def test_the_example_search_loads(tmp_path):
    (example,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPO / "docs/sweeps.md").read_text())
    (tmp_path / "exp.yaml").write_text(example)
    problems = Problems()
    assert load_file(tmp_path / "exp.yaml", Overrides(), problems)[0].sweep.size == 64
    problems.raise_if_any()
