"""The manual agrees with the code."""

import pkgutil
import re
import runpy
import signal

import pytest
from support.site import REPO

from hpckit.core.follow import EndUnknown
from hpckit.errors import HpckitError, InputError
from hpckit.explain.causes import Cause
from hpckit.script.directives import as_directives, options_for
from hpckit.spec.config import CONFIG_KEYS, load_config, site_settings
from hpckit.spec.load import Overrides, load_file
from hpckit.spec.problems import Problems
from hpckit.spec.settings import KEYS
from hpckit.util.caller import LOCAL_CALLER

INDEX = REPO / "docs/README.md"
PAGES = [REPO / "README.md", REPO / "CHANGELOG.md", REPO / "CONTRIBUTING.md", *sorted((REPO / "docs").rglob("*.md"))]


def first_column(page, heading):
    section = (REPO / "docs" / page).read_text().split(heading)[1].split("\n## ")[0]
    return set(re.findall(r"(?m)^\| `(\w+)", section))


def test_every_key_is_listed():
    assert first_column("reference/experiment-file.md", "## Keys") == set(KEYS)


def test_the_command_reference_is_up_to_date():
    generator = runpy.run_path(str(REPO / "docs/make_command_reference.py"))
    fix = "docs/reference/commands.md is out of date. To write it again, run: python docs/make_command_reference.py"
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["make_page"](), fix


def test_the_index_lists_every_page():
    listed = {INDEX.parent / link for link in re.findall(r"\]\((\w[^)#]*)\)", INDEX.read_text())}
    assert listed == set(INDEX.parent.glob("*/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_every_example_file_loads(page, tmp_path, monkeypatch):
    monkeypatch.setenv("HPCKIT_CONFIG", str(file := tmp_path / "example.yaml"))
    for name in ("SCRATCH", "USER", "MIRROR_PASSWORD"):
        monkeypatch.setenv(name, "/value" if name == "SCRATCH" else "value")
    for example in re.findall(r"(?s)```yaml\n(.*?)```", page.read_text()):
        problems, keys = Problems(), set(re.findall(r"(?m)^(\w+):", example))
        if keys <= set(KEYS):
            file.write_text(example + "run: x\n" * ("run" not in keys))
            load_file(file, Overrides(), problems)
        else:
            file.write_text(example)
            load_config(problems, LOCAL_CALLER)
        problems.raise_if_any()


def test_the_configs_keys_and_the_exit_codes_are_listed():
    table = (REPO / "docs/reference/configuration.md").read_text().split("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (`.*?) \|", table)))) == set(CONFIG_KEYS)
    codes = re.findall(r"(?m)^\| ([0-9]+) \|", (REPO / "docs/reference/command-line.md").read_text())
    errors = [HpckitError, InputError, EndUnknown]
    assert list(map(int, codes)) == [0, *(error.exit_code for error in errors), 128 + signal.SIGINT]


def test_the_limits_are_the_codes():
    limits = {
        "text.MAX_BYTES yamltree.MAX_DEPTH yamltree.MAX_ALIASES load.MAX_FILES values.MAX_NAME_BYTES": "spec",
        "sizes.MAX_VALUE_BYTES sizes.MAX_TOTAL_BYTES": "spec",
        "listing.MAX_ENTRIES listing.MAX_TOTAL_BYTES dotenv_files.MAX_BYTES": "snapshot",
        "file_list.MAX_DATA_FILES": "remote",
        "lockfile.MAX_LOCK_BYTES": "environments",
        "pipeline.MAX_STEPS sweep.MAX_TRIALS repos.MAX_SWEPT_REPOS": "spec",
        "metrics.MOST_AVERAGED": "core",
        "units.MAX_TRIALS_ON_A_GPU": "spec",
        "files.MAX_FILES": "results",
        "executor.MAX_PICKLED_BYTES": "python",
        "dstack_backend.LARGEST_PROJECT": "backends.cloud",
    }
    real = [
        pkgutil.resolve_name(f"hpckit.{package}.{name}") for names, package in limits.items() for name in names.split()
    ]
    stated = re.findall(r"(?m)\| ([0-9,]+) ?(kB|MB|GB)?\w* \|$", (REPO / "docs/reference/limits.md").read_text())
    for limit, (number, unit) in zip(real, stated, strict=True):
        assert limit in [
            int(number.replace(",", "")) * base ** ["", "kB", "MB", "GB"].index(unit) for base in (1000, 1024)
        ]


def test_the_example_script_is_the_real_one():
    assert (REPO / "tests/fixtures/plain.sbatch").read_text() in (REPO / "docs/how-to/committed-scripts.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPO)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / file if file else page).read_text())
        anchors = [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_every_cause_is_listed():
    section = (REPO / "docs/reference/states.md").read_text().split("## Causes")[1]
    cells = re.findall(r"(?m)^\| (`.*?) \|", section)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == {cause.value for cause in Cause}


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
        re.findall(
            r"(?s)```yaml\n(.*?)```",
            (REPO / "docs/reference/configuration.md").read_text().split("# Examples for three sites")[1],
        )[number]
    )
    (tmp_path / "exp.yaml").write_text("run: x\npartition: p\ngpus: 2\nmem: 1G")
    monkeypatch.setenv("HPCKIT_CONFIG", str(tmp_path / "config.yaml"))
    monkeypatch.setenv("SCRATCH", "/scratch")
    problems = Problems()
    config = load_config(problems, LOCAL_CALLER)
    experiment, _ = load_file(tmp_path / "exp.yaml", Overrides(), problems, config.defaults)
    options = options_for(experiment, site_settings(config.defaults, tmp_path, problems))
    problems.raise_if_any()
    assert " ".join(as_directives(options)) == f"{directives} --no-requeue"


def test_the_example_search_loads(tmp_path):
    (example,) = re.findall(r"(?s)```yaml\n(.*?)```", (REPO / "docs/how-to/sweeps.md").read_text())
    (tmp_path / "exp.yaml").write_text(example)
    problems = Problems()
    assert load_file(tmp_path / "exp.yaml", Overrides(), problems)[0].sweep.size == 64
    problems.raise_if_any()
