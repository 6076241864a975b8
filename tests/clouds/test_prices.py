"""All that happens before anything is rented."""

import json
import os
import sys

import pytest
from support.providers import KEY, SESSION_KEY, vast_offer
from support.renting import QUICK

from hpckit.backends.cloud import gpus
from hpckit.backends.cloud.provider import Offer


def offered(user, *flags):
    return [(row["partition"], row["gpu"]) for row in user.json("cloud", "offers", *flags)]


def test_offers_are_filtered_and_sorted(user, vast, runpod):
    rows = user.json("cloud", "offers")
    prices = [row["price_per_hour"] for row in rows]
    assert prices == sorted(prices)
    assert prices[0] == 0.31  # the cheaper ones are unreliable, arm64 or soon to expire, or their driver is too old
    assert {row["image"] for row in rows if "V100" in row["gpu"]} == {"pytorch/pytorch:2.14.1-cuda12.6-cudnn9-runtime"}
    assert offered(user, "--gpu", "h100:8") == [("vast", "H100 SXM"), ("runpod", "H100 80GB HBM3")]
    assert offered(user, "--gpu", "l4") == [("runpod", "L4")]
    assert offered(user, "--gpu", "40gb") == [("vast", "L40S"), ("runpod", "H100 80GB HBM3")]
    assert "No offer" in user.hpckit("cloud", "offers", "--max-price", "0.05", code=1).stderr
    user.configure(
        fast={"provider": "vast", "bandwidth": 1000},
        loose={"provider": "vast.ai", "reliability": "85%", "max_price": "$0.15"},
        solid={"provider": "vast", "datacenter": True, "dlperf": 50},
        cheap={"provider": "runpod", "cloud": "community", "max_price": 0.3},
    )
    assert offered(user, "-p", "fast") == [("fast", "L40S")]
    assert offered(user, "-p", "loose") == [("loose", "RTX 4090")]
    assert offered(user, "-p", "solid", "--gpu", "8") == [("solid", "H100 SXM")]
    assert offered(user, "-p", "cheap") == [("cheap", "L4")]


def test_avail_shows_prices_beside_slurms_partitions(slurm, vast):
    slurm.env |= vast.env
    slurms, clouds = slurm.hpckit("avail").stdout.split("\n\n")
    assert "TIME LIMIT" in slurms
    assert "$0.31" in clouds
    rows = slurm.json("avail")
    assert rows[0]["price_per_hour"] is None
    assert rows[-1].keys() == {*rows[0], "offer"}
    assert len(vast.calls("POST")) == 1


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("vast", "project/.env", f"\ufeffexport VAST_API_KEY='{KEY}'\r\n"),
        ("vast", "home/.config/vastai/vast_api_key", f"{KEY}\n"),
        ("vast", "home/.vast_api_key", KEY),
        ("runpod", "home/.runpod/config.toml", f'apikey = "{KEY}"\n'),
        ("runpod", "home/.runpod/config.toml", f"[default]\napi_key='{KEY}'\n"),
    ],
)
def test_where_a_key_is_found(user, request, name, file, text):
    request.getfixturevalue(name)
    del user.env[f"{name.upper()}_API_KEY"]
    assert f"Export {name.upper()}_API_KEY" in user.refused("cloud", "offers", "-p", name)
    user.write({file: text.encode()}, user.root)
    assert offered(user)


def test_a_dear_run_needs_agreement_and_a_dry_run_rents_nothing(user, vast):
    user.write({"exp.yaml": QUICK})
    said = user.refused("submit", "-p", "vast", "--gpu", "h100:8")
    assert "up to $20.00 an hour, and $140.00 at worst" in said
    assert "agree with -y" in said
    assert "$20.00 an hour" in user.refused("submit", "-p", "vast", "--gpu", "h100:8", "--max-cost", "9")
    assert "$17.15 at worst" in user.refused("submit", "-p", "vast", "--time", "2d")
    assert "$17.85 at worst" in user.refused("submit", "-p", "vast", "--time", "1h", "--sweep", "x=1..50")
    dry = user.hpckit("submit", "-p", "vast", "--gpu", "h100:8", "--dry-run")
    assert "$140.00 at worst" in dry.stderr
    assert "echo precious" in dry.stdout
    assert "within 5 hours" in user.hpckit("check", "-p", "vast", "--gpu", "0").stderr
    assert not vast.calls(vast.create)


def test_a_long_wait_to_be_fetched_is_not_taken_from_the_job(user, vast):
    user.configure(vast={"linger": "2h"})
    user.write({"exp.yaml": QUICK + "time: 1h\n"})
    assert "within 3 hours 46 min" in user.hpckit("check", "-p", "vast").stderr


def test_what_finds_no_offer_is_named(user, vast):
    user.write({"exp.yaml": QUICK + "mem: 64G\n"})
    said = user.hpckit("check", "-p", "vast", "--gpu", "RTX 4090:3", code=1).stderr
    assert all(words in said for words in ("3 × RTX4090", "64 GB of memory", "1, 2, 4 or 8"))
    assert "Did you mean vast?" in user.refused("check", "-p", "Vast.ai")
    user.configure(cheap={"max_price": 0.3})
    assert "`provider` is missing" in user.refused("check")


def test_only_a_flag_lifts_the_partitions_cap(user, vast):
    user.configure(vast={"max_price": 0.2})
    user.write({"exp.yaml": QUICK + "max_price: 9\n"})
    assert "costs $0.31 an hour, and `max_price` is $0.20" in user.hpckit("check", "-p", "vast", code=1).stderr
    assert "up to $0.32" in user.hpckit("check", "-p", "vast", "--max-price", "0.32").stderr


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        ("conda: mine", (), "the env mine exists only here"),
        ("nodes: 2", (), "vast cannot run a job on several nodes, because it gives one machine"),
        ("time: 0", (), "must have a time limit"),
        ("secrets: [VAST_API_KEY]", (), "never goes onto a rented machine"),
        ("inputs: [/data/big]", (), "is not on a rented machine"),
        ("max_cost: 0.001", (), "leaves the job no time"),
        ("max_price: 0,60", (), "with a decimal point"),
        ("", ("--hold",), "paid for while its job waits"),
        ("steps: {a: {}, b: {after: a}}", (), "vast cannot run a pipeline"),
    ],
)
def test_what_a_cloud_cannot_run_is_refused(user, vast, keys, flags, words):
    user.write({"exp.yaml": QUICK + keys})
    assert words in user.refused("submit", "-p", "vast", *flags)
    assert not vast.calls(vast.create)


def test_only_submit_rerun_and_debug_rent_a_machine(user, vast):
    user.write({"exp.yaml": QUICK + "partition: vast\nprepare: echo made >made.txt\n"})
    refusal = "vast cannot share this machine's storage with a job"
    assert refusal in user.hpckit("doctor", "--job", "-p", "vast", code=2).stderr
    assert refusal in user.hpckit("doctor", "--job", "exp.yaml", code=2).stderr
    program = "import hpckit; hpckit.Executor('exp.yaml').submit(print)"
    assert refusal in user.call(sys.executable, "-c", program, code=1).stderr
    assert "cannot run a committed script" in user.refused("render", "exp.yaml")
    assert "has no environment for hpckit to build" in user.refused("env", "build", "exp.yaml")
    user.hpckit("prepare", "exp.yaml")
    assert not vast.calls("POST")  # not even a search for offers
    user.hpckit("check")
    user.hpckit("submit", "--dry-run", "-y")
    assert vast.calls("POST")
    assert not vast.calls(vast.create)


def test_render_refuses_a_cloud(user):
    user.write({"exp.yaml": QUICK + "partition: runpod\n"})
    assert "runpod cannot run a committed script" in user.refused("render", "exp.yaml")


def test_a_template_and_a_volume_go_into_the_order(user, runpod):
    user.configure(golf={"provider": "runpod", "template": "y5cejece4j", "volume": "vol1", "boot_timeout": "1s"})
    runpod.faults = ["never_starts"] * 3
    user.hpckit("submit", "-p", "golf", "--gpu", "l4", "--", "true", code=1)
    order = runpod.made[0].order
    assert (order["templateId"], "image" in order) == ("y5cejece4j", False)
    assert order["mounts"] == {"network": [{"volumeId": "vol1", "path": "/workspace"}]}
    assert order["dataCenterIds"] == ["EU-RO-1"]


def test_a_container_is_the_machines_image(user, runpod):
    digest = f"sha256:{'a' * 64}"
    user.configure(runpod={"boot_timeout": "1s"})
    user.write({"hpckit.lock": json.dumps({"format": 1, "pins": {}, "images": {"docker://lab/torch:2": digest}})})
    user.write({"exp.yaml": "container: docker://lab/torch:2\ngpus: l4\nrun: 'true'"})
    user.write({"file.yaml": "container: a.sif\nrun: 'true'"})
    runpod.faults = ["never_starts"] * 3
    assert "Not used" not in user.hpckit("submit", "-p", "runpod", code=1).stderr
    assert runpod.made[0].order["image"] == f"lab/torch:2@{digest}"
    assert "Name a docker:// address" in user.refused("submit", "file.yaml", "-p", "runpod")


def test_a_pod_with_a_volume_is_offered_only_in_its_data_centre(user, runpod):
    user.configure(runpod={"volume": "vol1"}, other={"provider": "runpod", "volume": "absent"})
    assert offered(user, "-p", "runpod") == [("runpod", "L4"), ("runpod", "RTX 4090")]
    assert "no network volume absent" in user.refused("cloud", "offers", "-p", "other")


def test_a_gpu_is_searched_by_vasts_own_spelling(user, vast):
    vast.offers += [vast_offer(20, "RTX 4000Ada", 0.2), vast_offer(21, "Tesla P40", 0.1, compute_cap=610)]
    assert offered(user, "--gpu", "rtx4000ada") == [("vast", "RTX 4000Ada")]
    assert offered(user, "--gpu", "p40") == [("vast", "Tesla P40")]


def test_an_account_with_a_second_factor_uses_its_session(user, vast):
    vast.wants_second_factor, folder = True, user.home / ".config/vastai"
    user.write({"vast_api_key": KEY, "vast_tfa_key": SESSION_KEY}, folder)
    assert offered(user)
    user.write({"vast_tfa_key": "an-expired-session"}, folder)
    assert "has expired. Run `vastai tfa login`" in user.hpckit("cloud", "offers", code=1).stderr
    user.write({"vast_tfa_key": SESSION_KEY}, folder)
    os.utime(folder / "vast_tfa_key", (0, 0))  # it is of the key that was stored before
    assert "asks for a second factor" in user.hpckit("cloud", "offers", code=1).stderr


@pytest.mark.parametrize(
    ("typed", "fitting", "others"),
    [
        ("h100", ["H100 SXM", "H100 PCIE", "NVIDIA H100 80GB HBM3", "H100"], ["H200", "GH100X"]),
        ("H100-SXM", ["H100 SXM", "NVIDIA H100 80GB HBM3"], ["H100 NVL", "NVIDIA H100 PCIe"]),
        ("a100", ["A100 SXM4", "NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"], ["A10", "RTX A1000"]),
        ("RTX_4090", ["RTX 4090", "NVIDIA GeForce RTX 4090", "RTX4090"], ["RTX 4090D", "RTX 3090"]),
        ("l4", ["L4", "NVIDIA L4"], ["L40", "L40S"]),
        ("v100", ["Tesla V100", "Tesla V100-SXM2-32GB"], ["Tesla P100"]),
        ("rtx6000ada", ["RTX 6000Ada", "NVIDIA RTX 6000 Ada Generation"], ["RTX A6000"]),
        ("p40", ["Tesla P40"], ["Tesla P4", "Quadro P4000"]),
        ("rtx4000ada", ["RTX 4000Ada", "NVIDIA RTX 4000 Ada Generation"], ["Q RTX 4000", "RTX A4000"]),
        ("rtx8000", ["Q RTX 8000", "Quadro RTX 8000"], ["A800 PCIE"]),
        ("rtx-pro-6000", ["RTX PRO 6000 WS", "NVIDIA RTX PRO 6000 Blackwell Server Edition"], ["RTX 6000Ada"]),
    ],
)
def test_gpu_names(typed, fitting, others):
    assert [name for name in fitting + others if gpus.suits(Offer("1", name, 1, 80, 1, 0), typed)] == fitting
    assert gpus.matching_names(typed, fitting + others) == fitting
