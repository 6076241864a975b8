"""Keeping secrets out of what is uploaded."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

_BLOCK = 4 * 1024**2
_KEY_FILE = re.compile(
    r"(.*/)?(id_(rsa|ecdsa|ed25519)|\.netrc|\.git-credentials|\.pypirc|credentials(\.json)?|.*\.pem)"
)
# Tokens that tell themselves by their look. Each starts with plain text, which is what makes a search fast.
_TOKENS = (
    rb"hf_[A-Za-z0-9]{34}",
    rb"ghp_[A-Za-z0-9]{36}",
    rb"github_pat_\w{60,100}",
    rb"wandb_v1_\w{60,100}",
    rb"sk-(?:proj|ant)-[\w-]{40,200}",
)
# What follows such a label is one too, as in the output of `env`. The group is what is kept of a match.
_LABELLED = tuple(
    rb"""(%s["']?(?:=|: )["']?)(?=[\w+/.-]{0,200}\d)[\w+/.-]{12,200}""" % n
    for n in (b"_KEY", b"_TOKEN", b"_SECRET", b"PASSWORD")
)
_LABELLED += (rb"(://[\w.%-]{1,60}:)[^\s/@\[]{4,200}(?=@\w)",)
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,12}PRIVATE KEY-----")


class Screen:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        known = sorted(map(os.fsencode, secrets.values()), key=len, reverse=True)
        self._patterns = [re.compile(pattern) for pattern in (*map(re.escape, known), *_TOKENS, *_LABELLED)]
        self._overlap = max([300, *map(len, known)])

    def digest(self, name: str, path: Path) -> str | None:
        """The file's SHA-256, or None if it holds a secret."""
        if _KEY_FILE.fullmatch(name):
            return None
        digest, tail = hashlib.sha256(), b""
        for block in _blocks(path):
            digest.update(block)
            text, tail = tail + block, block[-self._overlap :]
            if any(pattern.search(text) for pattern in (*self._patterns, _PRIVATE_KEY)):
                return None
        return digest.hexdigest()

    def mask(self, path: Path, copy: Path) -> None:
        with open(copy, "wb") as out:
            held = b""  # it may be the start of a secret
            for block in _blocks(path):
                text = self._masked(held + block)
                out.write(text[: -self._overlap])
                held = text[-self._overlap :]
            out.write(held)

    def mask_text(self, text: str) -> str:
        return os.fsdecode(self._masked(os.fsencode(text)))

    def _masked(self, text: bytes) -> bytes:
        for pattern in self._patterns:
            text = pattern.sub(rb"\1[secret]" if pattern.groups else b"[secret]", text)
        return text


def _blocks(path: Path) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield block
