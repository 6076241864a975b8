"""A run that hpckit 0.1 stored, with what its `show --json` printed."""

import json
from pathlib import Path

from support.site import REPO


def test_a_run_of_0_1_shows_the_same_and_resumes(local):
    stored = json.loads((REPO / "tests/fixtures/release-0.1.json").read_text().replace("@ROOT@", str(local.root)))
    local.write({name: text.encode() for name, text in stored["files"].items()}, local.root)
    then, now = stored["show"], local.json("show", "old-1")
    assert then.pop("attempts")[0].items() <= now["attempts"][0].items()
    assert then.items() <= now.items()

    local.hpckit("rerun", "old-1", "--resume", "-s", "word=two", "-s", "code=0", "--wait")
    assert Path(now["workdir"], "notes").read_text() == "one\ntwo\n"
    assert local.ended(*local.json("rerun", "old-1"))["text"] == "two\n"
