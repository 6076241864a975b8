"""The manual agrees with the code."""

import re

import pytest
from support.site import REPO

from hpckit.cli.main import COMMANDS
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
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
