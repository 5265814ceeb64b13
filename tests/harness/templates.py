"""A template, with a service's keys, loaded as a playbook would load it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from infdeploy.documents.reading import parse_document
from infdeploy.findings import Findings, Origin
from infdeploy.project.services import ServiceReader
from tests.harness.project import CHECKOUT

SHARED = CHECKOUT.parent / "shared"
needs_shared = pytest.mark.skipif(not (SHARED / "samples").is_dir(), reason="there is no ../shared folder")


@dataclass
class Loaded:
    service: object
    findings: list

    @property
    def errors(self):
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def codes(self):
        return [finding.code for finding in self.errors]

    @property
    def warnings(self):
        return [finding.code for finding in self.findings if finding.severity == "warning"]

    @property
    def template(self):
        assert self.service, self.findings
        return self.service.template

    @property
    def argv(self):
        assert self.service, self.findings
        return self.service.command.argv("127.0.0.1", 8000)

    @property
    def flags(self):
        """The words after the address."""
        return self.argv[self.argv.index("8000") + 1 :]

    def value(self, flag):
        return self.argv[self.argv.index(flag) + 1]


def load(folder, template, keys="", name="template.yaml", variables=None, **more_keys):
    """`template` is a path, text, bytes or a mapping. `keys` is YAML text, for keys whose spelling matters."""
    if not isinstance(template, Path):
        text = template if isinstance(template, str | bytes) else yaml.safe_dump(template, sort_keys=False)
        template = folder / name
        template.write_bytes(text if isinstance(text, bytes) else text.encode())
    given = {"name": "chat", "hosts": "all", "template": str(template), **more_keys}
    findings = Findings()
    service_keys = parse_document(yaml.safe_dump(given, sort_keys=False) + keys, folder / "site.yml", findings)
    service_keys.origin = Origin(folder / "site.yml", 1)
    service = ServiceReader([folder], findings).read(service_keys, "systemd", (variables or {}).get)
    return Loaded(service, list(findings))


def template_for(engine, **block):
    return {"engine": engine, "model": "acme/model", **({engine: block} if block else {})}


def card(**fields):
    """A field set to None is left out."""
    whole = {
        "servingcard": "1.0",
        "model": "acme/model",
        "variant": "plain",
        "hardware": "nvidia-l40s",
        "framework": "vllm",
        "author": "ada",
        "created": "2026-01-02",
        "method": "manual",
        "benchmark": {"single_stream": {"tok_s": 1.5}},
        **fields,
    }
    return {key: value for key, value in whole.items() if value is not None}


def specification(number):
    (path,) = (SHARED / "seeds").glob(f"{number}_*.txt")
    return path.read_text()


def json_examples():
    text = specification("000").partition("JSON Examples")[2]
    return [json.loads(example) for example in re.findall(r"^\{$.*?^\}$", text, re.MULTILINE | re.DOTALL)]
