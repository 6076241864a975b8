"""Validating calls against RunPod's OpenAPI file. It is not in this repository: RUNPOD_OPENAPI names a copy."""

import functools
import json
import os
import re
from pathlib import Path

import jsonschema

from support.site import REPO

SPEC = Path(os.environ.get("RUNPOD_OPENAPI") or REPO.parent / "shared/data/runpod/openapi.json")


@functools.cache
def _spec():
    return json.loads(SPEC.read_text())


def _resolved(node):
    return functools.reduce(dict.get, node["$ref"].split("/")[1:], _spec()) if "$ref" in node else node


def _validate(value, schema):
    jsonschema.Draft202012Validator({**schema, "components": _spec()["components"]}).validate(value)


def check_against_the_spec(exchanges):
    for exchange in exchanges if SPEC.exists() else ():
        method, path = exchange.call.split()
        if path == "/graphql":  # a pod's last resort, in the older API
            continue
        (entry,) = (
            e for pattern, e in _spec()["paths"].items() if re.fullmatch(re.sub("{.*?}", "[^/]+", pattern), path)
        )
        operation = entry[method.lower()]
        known = {p["name"]: p["schema"] for p in map(_resolved, operation.get("parameters", []))}
        for name, text in exchange.query.items():
            is_list = _resolved(known[name]).get("type") == "array"
            _validate(text.split(",") if is_list else int(text) if text.isdecimal() else text, known[name])
        if "requestBody" in operation:
            _validate(exchange.body, _resolved(operation["requestBody"])["content"]["application/json"]["schema"])
        if exchange.reply:
            status, body = exchange.reply
            for content in _resolved(operation["responses"][str(status)]).get("content", {}).values():
                _validate(body, content["schema"])
