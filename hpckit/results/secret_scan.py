"""Finds secrets in the files of an upload, and masks them in logs."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from hpckit.results.archives import Stream, packed_files
from hpckit.results.credentials import Credentials
from hpckit.spec.secret_rules import Place, is_secret

_BLOCK_BYTES = 4 * 1024**2
_KEY_FILE = re.compile(
    r"id_(rsa|dsa|ecdsa|ed25519)|\.netrc|\.git-credentials|\.pypirc|credentials(\.json)?|kaggle\.json|.*\.pem"
    r"|.*\.env|\.envrc|\.env\.(?!example|sample|template|(json|ya?ml|txt)$).*"
)
# These tokens have a known format. Each pattern starts with fixed text, which makes the search fast.
_TOKENS = (
    rb"hf_[A-Za-z0-9]{34}",
    rb"ghp_[A-Za-z0-9]{36}",
    rb"github_pat_\w{60,100}",
    rb"wandb_v1_\w{60,100}",
    rb"sk-(?:proj|ant)-[\w-]{40,200}",
)
_ASSIGNMENT = rb"""\\?["']?\s{0,3}[=:,]\s{0,3}\\?["']?"""
_LABELS = (b"_KEY", b"_TOKEN", b"_SECRET", b"PASSWORD")
# Only printable characters match, because gigabytes of weights would otherwise match by chance.
_PASSWORD_IN_A_URL = rb"(://[\w.%-]{1,60}:)(?!(?:pass(?:wd|word)?|secret)@|[$<{*])[!-.0-?A-Z\\-~]{4,200}(?=@\w)"
_ANY_VALUE = rb"""(?![-+0-9.eE]+(?:[\s"',]|$)|[/~]|\[secret)[^\s"',]{8,200}"""
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]{0,12}PRIVATE KEY-----")


class _Rule(NamedTuple):
    pattern: re.Pattern[bytes]  # If it has a group, masking keeps the text of the first one.
    confirms: Callable[[re.Match[bytes]], bool] = lambda _: True
    is_for_text: bool = False  # The rule does not apply to binary files.


class SecretScanner:
    def __init__(self, credentials: Credentials) -> None:
        known = sorted(map(os.fsencode, credentials.values), key=len, reverse=True)
        self._rules = [_Rule(re.compile(text)) for text in (*map(re.escape, known), *_TOKENS, _PASSWORD_IN_A_URL)]
        for label in _LABELS:  # as in the output of `env`
            pattern = re.compile(rb"""(%s["']?(?:=|: )["']?)((?=[\w+/.-]{0,200}\d)[\w+/.-]{12,200})""" % label)
            self._rules.append(_Rule(pattern, _is_a_labelled_key))
        for name, value in credentials.entries:
            label = re.escape(os.fsencode(name))
            wanted = _ANY_VALUE if value is None else re.escape(os.fsencode(value))
            pattern = re.compile(rb"(%s(?<!\w%s)%s)%s" % (label, label, _ASSIGNMENT, wanted))
            self._rules.append(_Rule(pattern, is_for_text=True))
        lengths = [*map(len, known), *(len(os.fsencode(value or "")) for _, value in credentials.entries)]
        self._overlap = 300 + max(lengths, default=0)

    def digest(self, name: str, path: Path) -> str | None:
        """Returns the file's SHA-256, or None if it holds a secret. An archive in it may raise Unreadable."""
        if _KEY_FILE.fullmatch(os.path.basename(name)):
            return None
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            if self._has_secret(file, digest.update) or any(map(self._has_secret, packed_files(file))):
                return None
        return digest.hexdigest()

    def mask(self, path: Path, copy: Path) -> None:
        """Writes a copy of the file with `[secret]` in place of each secret."""
        with open(path, "rb") as file, open(copy, "wb") as out:
            tail = b""  # It is written later, because it may be the start of a secret.
            for block in _blocks(file):
                text = self._mask_all(tail + block)
                out.write(text[: -self._overlap])
                tail = text[-self._overlap :]
            out.write(tail)

    def mask_text(self, text: str) -> str:
        return os.fsdecode(self._mask_all(os.fsencode(text)))

    def _has_secret(self, file: IO[bytes] | Stream, on_block: Callable[[bytes], None] = lambda _: None) -> bool:
        tail, is_text = b"", None
        for block in _blocks(file):
            on_block(block)
            if is_text is None:
                is_text = b"\0" not in block[:1024]
            text = tail + block
            tail = text[-self._overlap :]
            if _PRIVATE_KEY.search(text):
                return True
            for rule in self._rules:
                if (is_text or not rule.is_for_text) and any(map(rule.confirms, rule.pattern.finditer(text))):
                    return True
        return False

    def _mask_all(self, text: bytes) -> bytes:
        for rule in self._rules:
            text = _mask(rule, text)
        return text


def _mask(rule: _Rule, text: bytes) -> bytes:
    def replacement(match: re.Match[bytes]) -> bytes:
        if not rule.confirms(match):
            return match[0]
        return (match[1] if rule.pattern.groups else b"") + b"[secret]"

    return rule.pattern.sub(replacement, text)


def _is_a_labelled_key(match: re.Match[bytes]) -> bool:
    before = match.string[max(match.start() - 10, 0) : match.start()]
    name = (before + match[1].rstrip(b"\"'=: ")).decode("latin-1")
    return is_secret(name, match[2].decode(), Place.UPLOAD)


def _blocks(file: IO[bytes] | Stream) -> Iterator[bytes]:
    while block := file.read(_BLOCK_BYTES):
        yield block
