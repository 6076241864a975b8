"""A credential reaches a rented machine only if it is declared, or needed."""

import pytest
from support.providers import Provider
from support.renting import WAITS, submit
from support.server import TOKEN

from hpckit.backends.cloud.tokens import needed_tokens
from hpckit.errors import InputError
from hpckit.remote.credential_files import holds_credentials
from hpckit.spec.config import valid_config
from hpckit.spec.experiment import Experiment
from hpckit.spec.project import Source
from hpckit.spec.repos import MODELSCOPE, Repo
from hpckit.util.caller import LOCAL_CALLER
from hpckit.util.progress import Lines

FIRST_LINE = "-----BEGIN {}PRIVATE KEY-----".format
BODY = "notARealKey" * 4


@pytest.mark.parametrize(
    ("path", "text", "is_credential"),
    [
        *((path, "x", True) for path in (".netrc", "a/id_ed25519", "data/kaggle.json", ".aws/config", "secrets.toml")),
        ("prod.env", "LR=0.1\nDB_PASSWORD=short\n", True),
        ("prod.env", "DB=postgres://ada:pw@host/db\n", True),
        ("prod.env", "LR=0.1\n# OLD_TOKEN=abc\n", True),
        ("deploy", f"{FIRST_LINE('OPENSSH ')}\n{BODY}\n", True),
        ("project-123.json", f'{{"private_key": "{FIRST_LINE("")}\\n{BODY}"}}', True),
        ("exp.yaml", "run: x\nnotify: ntfy://topic\n", True),
        ("exp.yaml", "run: x\nnotify: $URL\n", False),
        ("small.env", "# For a quick try\nLR=0.1\nMODEL=tiny\nHF_TOKEN=\n", False),
        ("example.env", "HF_TOKEN=put-yours-here\n", False),
        ("notes.md", f"A key starts with `{FIRST_LINE('')}`.", False),
        *((path, "x", False) for path in ("id_ed25519.pub", "credentials.py", "tokenizer.json", "ca.pem", "a.key")),
    ],
)
def test_which_files_hold_credentials(tmp_path, path, text, is_credential):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text(text)
    assert holds_credentials(tmp_path, path) is is_credential


def test_only_named_credentials_reach_the_machine(user, vast, server):
    server.push("models/org/tiny", {"config.json": "{}"})
    variables = {"HF_ENDPOINT": server.url, "HF_HUB_DISABLE_XET": "1"}
    user.env |= variables | {"HF_TOKEN": TOKEN}
    vast.variables, vast.ports = variables, [int(server.url.rpartition(":")[2])]
    user.write(dict.fromkeys(("prod.env", ".netrc", "id_ed25519", "data/kaggle.json"), "API_KEY=never-sent"))
    user.write({"secrets.json": "sent-on-request", "exp.yaml": "run: source prod.env\n"})
    assert "`inputs: [prod.env]`" in user.refused("submit", "-p", "vast")
    assert not vast.made

    submit(user, vast, WAITS + "models: [org/tiny]\ninputs: [secrets.json]\n")
    assert [vast.only.box.holds(text) for text in ("never-sent", TOKEN, "sent-on-request")] == [False, False, True]


class Hub(Provider):
    """It tells what the Hub tells of a repository, by its name."""

    def answer(self, method, url, key, body):
        name = url.split("/")[4]
        if name == "down":
            return 503, {}
        if name == "misspelled" or (name == "private" and key != TOKEN):
            return 401, {"error": "Repository not found"}
        return 200, {"id": f"org/{name}", "sha": "0" * 40, "gated": "manual" if name == "gated" else False}


@pytest.fixture
def tokens_for(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name, value in {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "MODELSCOPE_API_TOKEN": "other"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))
    source = Source(tmp_path, tmp_path)
    yield lambda repo: needed_tokens(Experiment("", "", models=(repo,)), source, valid_config(LOCAL_CALLER), Lines())
    hub.close()


@pytest.mark.parametrize(("name", "is_sent"), [("public", False), ("gated", True), ("private", True)])
def test_the_hubs_token_is_sent_only_if_a_repository_needs_it(tokens_for, name, is_sent):
    assert tokens_for(Repo("model", f"org/{name}")) == ({"HF_TOKEN": TOKEN} if is_sent else {})


def test_no_token_is_sent_on_a_guess(tokens_for, capsys):
    for repo in (Repo("model", "org/down"), Repo("model", "org/private", source=MODELSCOPE)):
        assert tokens_for(repo) == {}
        assert "under `secrets`" in capsys.readouterr().err
    with pytest.raises(InputError, match="Check its spelling"):
        tokens_for(Repo("model", "org/misspelled"))
