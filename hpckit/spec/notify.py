"""The key `notify`. No message here may quote an entry, because a URL is a secret."""

import re
from typing import Any, NamedTuple

from hpckit.spec import values
from hpckit.spec.problems import BadValue
from hpckit.spec.yamltree import Node

EVENTS = ("end", "fail", "hang", "recover")
HIDDEN = "hidden"  # what is stored in place of a URL
MAX_RECIPIENTS = 10
MAIL_ADDRESS = r"[\w.+'=-]+@[\w-]+(\.[\w-]+)*"
URL = r"[A-Za-z][\w+.-]*://\S*"
_VARIABLE = r"\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)\}"


class Notify(NamedTuple):
    to: tuple[str, ...]  # Each is a mail address, a URL or `$NAME`.
    on: tuple[str, ...] = EVENTS

    @property
    def addresses(self) -> list[str]:
        return [entry for entry in self.to if re.fullmatch(MAIL_ADDRESS, entry)]

    @property
    def variables(self) -> list[str]:
        return [entry[1:] for entry in self.to if entry.startswith("$")]

    @property
    def urls(self) -> list[str]:
        """Only an experiment that was just read from its file has these."""
        return [entry for entry in self.to if "://" in entry]

    def slurm_options(self, addresses: list[str], with_requeues: bool) -> dict[str, str]:
        """Return the options with which sbatch mails the events that Slurm knows of."""
        types = ["END"] if "end" in self.on else []
        if "end" in self.on or "fail" in self.on:
            types.append("FAIL")
        if "recover" in self.on and with_requeues:
            types.append("REQUEUE")
        return {"mail-user": ",".join(addresses), "mail-type": ",".join(types)} if types else {}

    def to_json(self) -> dict[str, Any]:
        return {"to": [HIDDEN if entry in self.urls else entry for entry in self.to], "on": list(self.on)}


def read_notify(node: Node) -> Notify | None:
    if isinstance(node.value, str) and node.value.lower() in values.OFF:
        return None
    given = values.entries(node, Notify._fields, "notify") if isinstance(node.value, dict) else {"to": node}
    if "to" not in given:
        raise BadValue("`to` is missing. Write it like `notify: {to: $SLACK_URL, on: [fail, hang]}`.")
    recipients = tuple(dict.fromkeys(entry for item in values.items(given["to"]) for entry in _recipients(item)))
    if len(recipients) > MAX_RECIPIENTS:
        raise BadValue(f"`notify` takes at most {MAX_RECIPIENTS} addresses and URLs.")
    if not recipients:
        return None
    return Notify(recipients, _events(given["on"]) if "on" in given else EVENTS)


def _recipients(node: Node) -> list[str]:
    words = re.split(r",?\s+", node.value.strip()) if isinstance(node.value, str) else [""]
    if "://" not in words[0]:  # A URL may have a comma of its own.
        words = [part for word in words for part in word.split(",")]
    found = []
    for word in words:
        if variable := re.fullmatch(_VARIABLE, word, re.ASCII):
            found.append(f"${variable[1] or variable[2]}")
        elif re.fullmatch(URL, word) and re.search(_VARIABLE, word):
            raise BadValue(
                "a variable cannot be a part of a URL. Put the whole URL into it, as in `notify: $SLACK_URL`."
            )
        elif word == HIDDEN or re.fullmatch(f"{MAIL_ADDRESS}|{URL}", word):
            found.append(word)
        else:
            raise BadValue("expected a mail address, a URL such as ntfy://TOPIC, or a variable such as $SLACK_URL.")
    return found


def _events(node: Node) -> tuple[str, ...]:
    events = [word.lower() for line in values.lines(node) for word in re.split(r"[,\s]+", line)]
    if not events:
        raise BadValue(f"`on` is empty. List some of {', '.join(EVENTS)}, or remove it.")
    for event in events:
        if event not in EVENTS:
            raise BadValue(f"an entry of `on` is not an event. Write some of {', '.join(EVENTS)}.")
    return tuple(event for event in EVENTS if event in events)
