"""The note beside a project that was sent from another machine. It stands in for git, which stayed there."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpckit.spec.project import SYNCED_NAME


def read_synced(project: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads(project.with_name(SYNCED_NAME).read_bytes()))
    return {"files": {}, "links": {}, "folders": [], "checkout": None}
