"""What a push takes for a secret. The values are made up."""

import bz2
import gzip
import io
import lzma
import random
import sys
import tarfile
import zipfile
import zlib

import pytest

from hpckit.results.archives import Unreadable
from hpckit.results.credentials import find_credentials
from hpckit.results.secret_scan import SecretScanner
from hpckit.spec.experiment import Experiment

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KEY = "q7Zk2PmX9vLw4RtB"


def screen(variables=None, environment=None, dotenv=None, dotenv_names=(), declared=None):
    experiment = Experiment("", "", vars=variables or {}, secrets=tuple(declared or ()))
    given = [list((entries or {}).items()) for entries in (environment, dotenv)]
    return SecretScanner(find_credentials(experiment, declared or {}, *given, dotenv_names))


@pytest.fixture
def holds(tmp_path):
    def holds(content, name="file", **sources):
        (file := tmp_path / "file").write_bytes(content.encode() if isinstance(content, str) else content)
        return screen(**sources).digest(name, file) is None

    return holds


@pytest.mark.parametrize("source", ["variables", "environment", "dotenv"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("METRIC_KEY", "val_loss"),
        ("SORT_KEY", "val/top1_accuracy_ema"),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("PAD_TOKEN", "<|reserved_special_token_250|>"),
        ("CACHE_KEY", "meta-llama/Meta-Llama-3.1-8B-Instruct"),
        ("MODEL_KEY", "AutoModelForCausalLM"),
        *[("MODEL_KEY", name) for name in ("MobileNetV2", "ResNet50x4", "GPT2LMHeadModel", "Wav2Vec2ForPreTraining")],
        ("MODEL_KEY", "facebook/wav2vec2-base"),
        ("METRIC_KEY", "top1Acc5"),
        ("DB_PASSWORD", "password"),
        ("AUTH_MODE", "disabled"),
        ("OUT_KEY", "/scratch/a1b2c3d4e5/out"),
    ],
)
def test_a_word_is_no_secret(holds, source, name, value):
    assert not holds(f"\0{name}={value} {value}", **{source: {name: value}})
    assert not holds(f"step,{value}\n", **{source: {name: value}})


@pytest.mark.parametrize("source", ["variables", "environment", "dotenv"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MY_TOKEN", KEY),
        ("GITLAB_PAT", f"glpat-{KEY}"),
        ("X_KEY", "0f3c9a52-7d1e-4b6a-9c28-e5f1a7b3d640"),
        ("SERVICE_API_KEY", "only-plain-words"),
        ("DB_PASSWORD", "correct-horse"),
        ("DB_PASSWORD", "20481024"),
    ],
)
def test_a_credential_is_found_in_any_file(holds, source, name, value):
    assert holds(f"\0{value}\0", **{source: {name: value}})


def test_every_value_of_dotenv_is_screened(holds):
    assert holds(f"\0{KEY}", dotenv={"ANYTHING": KEY})
    for dump in ("DB=plain-words", '{"DB": "plain-words"}', "DB: plain-words", "[('DB', 'plain-words')]"):
        assert holds(dump, dotenv={"DB": "plain-words"})
        assert holds(dump, dotenv_names=["DB"])  # where the file itself is not at hand
    assert not holds("LR=0.000001 WANDB=plain-words", dotenv={"LR": "0.000001", "DB": "plain-words"})
    assert not holds("LR=0.000001 DB=[secret]", dotenv_names=["LR", "DB"])
    assert screen(dotenv={"DB": "plain-words"}).mask_text("DB=plain-words, plain-words") == "DB=[secret], plain-words"


@pytest.mark.parametrize(
    ("text", "is_secret"),
    [
        (f"SOME_TOKEN={KEY}", True),
        ("AWS_SECRET_ACCESS_KEY=wJalr0123456789", True),
        ("pg://u:hunter2@db", True),
        ('"METRIC_KEY": "val/top1_accuracy"', False),
        ("https://user:password@host", False),
        (b"://a:\x93\x01\xfe\xc2\x88@b", False),
    ],
)
def test_unknown_secrets_are_told_by_their_look(holds, text, is_secret):
    assert holds(text) == is_secret


def test_files_of_credentials_are_told_by_their_names(holds):
    assert all(holds("", f"work/{name}") for name in (".env", ".env.local", "prod.env", "kaggle.json", "id_rsa"))
    assert not any(holds("", f"work/{name}") for name in (".env.json", ".env.example", "env.txt"))


def zipped(content, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("first", bytes(2000))
        archive.writestr("second", content)
    return buffer.getvalue()


def tarred(content):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in (("first", bytes(20_000)), ("second", content)):
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


PACKINGS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": zipped,
    "zstd": zstd.compress,
    "tar.zst in two frames": lambda data: zstd.compress(tarred(data)[:5000]) + zstd.compress(tarred(data)[5000:]),
    "pzstd": lambda data: b"\x50\x2a\x4d\x18\4\0\0\0size" + zstd.compress(data),
    "zlib": zlib.compress,
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "gz of what starts like zlib": lambda data: gzip.compress(b"x^2" + data),
    "cut gz": lambda data: gzip.compress(data)[:-200],
    "gz in tar.gz": lambda data: gzip.compress(tarred(gzip.compress(data))),
    "zip in tar.gz": lambda data: gzip.compress(tarred(zipped(data))),
    "gz in stored zip": lambda data: zipped(gzip.compress(data), zipfile.ZIP_STORED),
    "stored zip in gz": lambda data: gzip.compress(zipped(data, zipfile.ZIP_STORED)),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_archives_are_looked_into(holds, packing):
    before, after = bytes(9000) + b"the key " * 50, random.Random(0).randbytes(1000)
    if "zst" in packing:  # zstd keeps random bytes as they are, and the key with them.
        after = bytes(random.Random(0).choices(b"abcdefgh", k=5000))
    packed = PACKINGS[packing](before + KEY.encode() + after)
    assert KEY.encode() not in packed
    assert holds(packed, declared={"A": KEY})
    assert not holds(PACKINGS[packing](before + after), declared={"A": KEY})


@pytest.mark.parametrize(
    "content", [b"7z\xbc\xaf\x27\x1c", gzip.compress(tarred(b"\x04\x22\x4d\x18 lz4"), mtime=0)], ids=["7z", "lz4"]
)
def test_an_archive_that_cannot_be_searched_is_not_called_clean(holds, content):
    with pytest.raises(Unreadable):
        holds(content)


def test_a_short_secret_is_found_after_its_name(holds):
    assert holds("DB_PW=hunter2", declared={"DB_PW": "hunter2"})
    assert not holds("the player hunter2", declared={"DB_PW": "hunter2"})


@pytest.mark.parametrize(
    "start", [b"\x28\xb5\x2f\xfd", b"x^", b"\x1f\x8b", b"BZh", b"\xfd7zXZ\0", b"PK\x03\x04", bytes(257) + b"ustar"]
)
def test_what_only_starts_like_an_archive_is_pushed(holds, start):
    assert not holds(start + random.Random(0).randbytes(2000))
