"""A small container image made from this machine's own programs, and Debian's registry on loopback to serve it."""

import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
from contextlib import suppress
from pathlib import Path

import httpx

from support.site import until

LOGIN = ("ada", "s3cret")
_BCRYPT_OF_LOGIN = "$2b$04$/8WHD8H4XYMkJmTImqaF0u5ZRsz35S5GPC20FbQCrBtkWYiEoj6Wy"
_PROGRAMS = "bash sh env cat ls mkdir rm sleep tr grep sed seq stdbuf base64 touch date id head tail"
_FOLDERS = ("/usr/lib/python3.11", "/usr/libexec/coreutils")
_LEFT_OUT = re.compile(r".*/(test|config-3\.11[^/]*|ensurepip|lib2to3|pydoc_data|idlelib|turtledemo)$")


def layer(with_python=True):
    """The image's files as a tar archive. It has /etc/in-the-image, which this machine lacks."""
    programs = [shutil.which(name, path="/usr/bin") for name in _PROGRAMS.split()]
    folders, modules = [], []
    if with_python:
        programs += ["/usr/bin/python3", "/usr/bin/git"]
        folders = _FOLDERS
        modules = ["/usr/bin/apt", *Path(_FOLDERS[0], "lib-dynload").glob("*.so")]  # apt has C++'s library, for torch
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs, *modules], text=True))
    folder = f"/lib/{platform.machine()}-linux-gnu"
    libraries += [f"{folder}/lib{name}" for name in ("pthread.so.0", "dl.so.2", "rt.so.1", "util.so.1")]  # for torch
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for path in sorted({*programs, *libraries, *folders}):
            archive.add(path, filter=lambda member: None if _LEFT_OUT.match(member.name) else member)
        for name, target in {"bin": "usr/bin", "usr/bin/python": "python3"}.items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
        for name in ("etc/in-the-image", "etc/passwd", "etc/group"):
            archive.addfile(tarfile.TarInfo(name))
    return buffer.getvalue()


class Registry:
    """It wants the LOGIN."""

    def __init__(self, folder, port):
        self.host = f"127.0.0.1:{port}"
        (folder / "htpasswd").write_text(f"{LOGIN[0]}:{_BCRYPT_OF_LOGIN}\n")
        settings = {"version": 0.1, "storage": {"filesystem": {"rootdirectory": str(folder / "registry")}}}
        settings |= {"http": {"addr": self.host}, "auth": {"htpasswd": {"realm": "test", "path": f"{folder}/htpasswd"}}}
        (folder / "registry.yml").write_text(json.dumps(settings))
        serve = ["docker-registry", "serve", folder / "registry.yml"]
        self._process = subprocess.Popen(serve, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self._client = httpx.Client(base_url=f"http://{self.host}", auth=LOGIN, trust_env=False, timeout=120)
        until(self._answers, "the registry")

    def _answers(self):
        with suppress(httpx.TransportError):
            return self._client.get("/v2/").is_success

    def close(self):
        self._client.close()
        self._process.kill()
        self._process.wait()

    def push(self, name, tag, files, variables):
        """`files` is a layer, and `variables` are the image's own. Gives the digest."""
        layer = self._blob(name, files, "layer.v1.tar")
        architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        config = {
            "architecture": architecture,
            "os": "linux",
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        config["config"] = {"Env": [f"{name}={value}" for name, value in variables.items()]}
        kind = "application/vnd.oci.image.manifest.v1+json"
        manifest = {"schemaVersion": 2, "mediaType": kind, "layers": [layer]}
        manifest["config"] = self._blob(name, json.dumps(config).encode(), "config.v1+json")
        reply = self._client.put(
            f"/v2/{name}/manifests/{tag}", content=json.dumps(manifest), headers={"Content-Type": kind}
        )
        return reply.raise_for_status().headers["Docker-Content-Digest"]

    def _blob(self, name, content, kind):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        place = self._client.post(f"/v2/{name}/blobs/uploads/").headers["Location"]
        self._client.put(f"{place}&digest={digest}", content=content).raise_for_status()
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest, "size": len(content)}
