"""Asking a registry for the digest that an image's tag has now. The container runtime does the pull itself."""

import base64
import hashlib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpckit.errors import HpckitError, InputError
from hpckit.spec.env_files import DOCKER
from hpckit.util import verbose
from hpckit.util.files import read_json

DOCKER_HUB = "registry-1.docker.io"
_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_LOGIN_FILES = ("~/.apptainer/docker-config.json", "~/.singularity/docker-config.json", "~/.docker/config.json")


class ImageName(NamedTuple):
    registry: str
    repository: str
    tag: str

    @classmethod
    def parse(cls, address: str) -> "ImageName":
        """The rules are Docker's: a first part with a dot or a port is a registry."""
        name = address.removeprefix(DOCKER).partition("@")[0]
        first, slash, rest = name.partition("/")
        registry = DOCKER_HUB
        if slash and (re.search("[.:]", first) or first == "localhost"):
            registry, name = first, rest
        repository, _, tag = name.partition(":")
        if registry in ("docker.io", "index.docker.io", DOCKER_HUB):
            return cls(DOCKER_HUB, repository if "/" in repository else f"library/{repository}", tag or "latest")
        return cls(registry, repository, tag or "latest")

    @property
    def is_on_this_machine(self) -> bool:
        """As for Docker, such a registry needs no TLS."""
        return self.registry.partition(":")[0] in ("localhost", "127.0.0.1")


def current_digest(address: str, environment: Mapping[str, str]) -> str:
    import httpx

    name = ImageName.parse(address)
    url = (
        f"{'http' if name.is_on_this_machine else 'https'}://{name.registry}/v2/{name.repository}/manifests/{name.tag}"
    )
    login = _login_for(name.registry, environment)
    headers = {"Accept": ", ".join(_MANIFEST_TYPES)}
    try:
        with httpx.Client(timeout=30, follow_redirects=True) as client, verbose.logged("GET", url):
            reply = client.get(url, headers=headers)
            scheme, _, challenge = reply.headers.get("WWW-Authenticate", "").partition(" ")
            asked = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
            if reply.status_code == 401 and scheme.lower() == "bearer" and "realm" in asked:
                grant = client.get(asked.pop("realm"), params=asked, auth=login)
                if grant.is_success:
                    token = grant.json().get("token") or grant.json().get("access_token")
                    reply = client.get(url, headers=headers | {"Authorization": f"Bearer {token}"})
            elif reply.status_code == 401 and login:
                reply = client.get(url, headers=headers, auth=login)
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise HpckitError(
            f"The registry {name.registry} cannot be reached: {error}. If your site pulls through a mirror, add the "
            "digest to the image's name, as in NAME@sha256:DIGEST. You can also name an image file."
        ) from None
    if reply.status_code in (401, 403):
        raise InputError(
            f"{name.registry} refuses {name.repository}. Check the name. If the image is private, "
            f"run `apptainer registry login docker://{name.registry}`, or add the login to Enroot's .credentials."
        )
    if reply.status_code == 404:
        raise InputError(f"{name.registry} has no image {name.repository}:{name.tag}. Check the name and the tag.")
    if not reply.is_success:
        raise HpckitError(f"{name.registry} answered with the status {reply.status_code}. Try again later.")
    return f"sha256:{hashlib.sha256(reply.content).hexdigest()}"


def _login_for(registry: str, environment: Mapping[str, str]) -> tuple[str, str] | None:
    """Look where Apptainer, Singularity and Enroot look."""
    for runtime in ("APPTAINER", "SINGULARITY"):
        if password := environment.get(f"{runtime}_DOCKER_PASSWORD"):
            return environment.get(f"{runtime}_DOCKER_USERNAME", ""), password
    hosts = {registry, *(["docker.io", "index.docker.io"] if registry == DOCKER_HUB else [])}
    for file in _LOGIN_FILES:
        for place, entry in (read_json(Path(file).expanduser(), "auths") or {}).get("auths", {}).items():
            if re.sub(r"^\w+://|/.*", "", place) in hosts and entry.get("auth"):
                user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
                return user, password
    with suppress(OSError):
        text = Path(environment.get("ENROOT_CONFIG_PATH", "~/.config/enroot"), ".credentials").expanduser().read_text()
        if entry := re.search(
            rf"machine\s+{re.escape(registry.partition(':')[0])}\s+login\s+(\S+)\s+password\s+(\S+)", text
        ):
            return entry[1], os.path.expandvars(entry[2])
    return None
