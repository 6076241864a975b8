"""Recognizing the files that hold credentials, which go to a rented machine only if the user names them."""

import os
import re
from pathlib import Path

from hpckit.snapshot import dotenv_files
from hpckit.snapshot.frozen_code import has_notify_url
from hpckit.snapshot.variables import is_harmless_value
from hpckit.spec.secret_rules import has_secret_name
from hpckit.standalone.manifest import CODE_SUFFIXES
from hpckit.util.patterns import lazy_pattern

_FOLDERS = frozenset({".aws", ".azure", ".docker", ".gnupg", ".kaggle", ".kube", ".runpod", ".ssh"})
_NAMES = lazy_pattern(
    r"(?i)id_(rsa|dsa|ecdsa|ed25519)(_sk)?|[._]netrc|kubeconfig|rclone\.conf|\.?vast_(api|tfa)_key"
    r"|\.(boto|git-credentials|my\.cnf|npmrc|pgpass|pypirc|s3cfg|secrets)|(kaggle|client_secrets?(_.*)?)\.json"
    r"|(.*[._-])?(credentials|secrets)\.(ini|json|toml|ya?ml)|credentials|.*\.(keytab|p12|pfx|ppk)"
)
_ENV_FILE = lazy_pattern(r"(?i)(?!(example|sample|template)\.env$).*\.env")
# With the start of its body, which a program that only looks for the first line lacks. In JSON, a line ends with `\n`.
_PRIVATE_KEY = lazy_pattern(
    r"-----BEGIN [A-Z ]{0,12}PRIVATE KEY( BLOCK)?-----(\s|\\[rn])+([A-Za-z0-9+/]{20}|\w[\w-]+: )"
)
_LARGEST_KEY_FILE = 32 * 1024  # bytes


def holds_credentials(project: Path, path: str) -> bool:
    """Judge a file by its name, and a small file also by its content."""
    *folders, name = path.split("/")
    file = project / path
    names = (name, os.path.basename(os.path.realpath(file)))
    if _FOLDERS.intersection(folders) or any(map(_NAMES.fullmatch, names)):
        return True
    is_code = name.endswith(CODE_SUFFIXES)
    if is_code and not name.endswith((".yaml", ".yml")):
        return False
    try:
        if file.stat().st_size > _LARGEST_KEY_FILE:
            return False
        data = file.read_bytes()
    except OSError:  # then it cannot be sent either
        return False
    if is_code:
        return has_notify_url(path, data)
    text = data.decode("latin-1")
    return bool(_PRIVATE_KEY.search(text)) or (any(map(_ENV_FILE.fullmatch, names)) and not _has_only_settings(text))


def _has_only_settings(text: str) -> bool:
    """An entry that is commented out counts too."""
    entries = dotenv_files.entries(text) | dotenv_files.entries(re.sub(r"(?m)^\s*#+\s*(?=(export )?\w+=)", "", text))
    return all(not has_secret_name(name) and is_harmless_value(name, value) for name, value in entries.items() if value)
