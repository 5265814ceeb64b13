"""The manual keeps in step with the schemas, the commands and itself, and each of its examples is valid."""

import ast
import importlib
import json
import re
import shlex
import textwrap

import pytest
import typer
import yaml

import infdeploy
from infdeploy.cli.commands import app
from tests.harness.project import CHECKOUT
from tests.harness.recipes import RECIPE

SOURCE = CHECKOUT / "src/infdeploy"
TOP_COMMAND = typer.main.get_command(app)
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(language, text, id=f"{page.name}-{number}")
    for page in PAGES
    for number, (language, text) in enumerate(re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M), 1)
]


def text_of(*pages):
    return "".join((CHECKOUT / "docs" / page).read_text() for page in pages)


def named_in(*pages):
    return set(re.findall(r"`([a-z_]+)[ `:]", text_of(*pages)))


def keys_listed(page, heading):
    """The first column of the table under this heading."""
    table = re.search(r"(^\|.*\n)+", text_of(page).partition(f"{heading}\n")[2], re.M)[0]
    return {key for row in table.splitlines()[2:] for key in re.findall(r"`(\w+)`", row.split("|")[1])}


def schema(name):
    return json.loads((CHECKOUT / f"schemas/{name}.schema.json").read_text())


def commands(command=None):
    command = command or TOP_COMMAND
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from commands(inner)


def test_the_reference_lists_exactly_the_keys_of_the_schemas():
    playbook = schema("playbook")["$defs"]
    service = playbook["service"]["properties"]
    assert keys_listed("playbook.md", "## Keys") == set(service)
    assert keys_listed("playbook.md", "## install") == set(service["install"]["properties"])
    assert keys_listed("playbook.md", "## readiness") == set(playbook["readiness"]["properties"])
    assert keys_listed("rollouts.md", "# Rollouts") == set(service["rollout"]["properties"])
    assert keys_listed("gateway.md", "# The gateway") == set(playbook["gateway"]["properties"])
    assert keys_listed("front-door.md", "# The front door") == set(playbook["door"]["properties"])
    assert keys_listed("hosts.md", "## Variables") >= set(schema("inventory")["$defs"]["variables"]["properties"])
    assert keys_listed("templates.md", "## The JSON template") == set(schema("json-template")["properties"]) - {
        "$schema"
    }


def test_every_command_and_option_is_documented():
    assert set(TOP_COMMAND.commands) <= named_in("commands.md")
    written = set(re.findall(r"(?<![\w-])--?[a-zA-Z][\w-]*", text_of(*(page.name for page in PAGES[1:]))))
    options = {tuple(one.opts) for command in commands() for one in command.params if one.param_type_name == "option"}
    assert [names for names in options if written.isdisjoint(names)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_the_readme_leads_to_every_page(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else ()
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", ["architecture.md", "testing.md"])
def test_every_path_that_the_maps_name_exists(page):
    paths = re.findall(r"`(\w[\w./-]*(?:/|\.(?:py|md|yml|json)))`", text_of(page))
    assert len(paths) > 10
    assert [path for path in paths if not (SOURCE / path).exists() and not (CHECKOUT / path).exists()] == []


def test_the_map_names_every_folder_of_the_source():
    packages = [*SOURCE.glob("*/__init__.py"), *SOURCE.glob("hostside/*/__init__.py")]
    folders = [f"`{package.parent.relative_to(SOURCE)}/`" for package in packages]
    assert folders and [folder for folder in folders if folder not in text_of("architecture.md")] == []


@pytest.mark.parametrize(("language", "text"), EXAMPLES)
def test_examples_are_valid(offline, language, text):
    groups = ("gpu", "h100", "edge", "sparks", "rtx5090", "prefill", "decode")
    hosts = {name: {"hosts": {f"{name}-[1:4].invalid": None}} for name in groups}
    offline.write("inventories/prod.yml", hosts)
    offline.write("recipes/models/Qwen/Qwen3.5-9B.yaml", RECIPE)
    offline.playbook({"name": "chat", "hosts": "gpu", "template": "qwen3-8b-vllm.json"})
    if language == "python":
        check_python(text)
    elif language in ("sh", "console") or text.startswith("# .github"):
        check_command_lines(text)
    else:
        errors = [one for one in infdeploy.validate(place(offline, language, text)).findings if one.severity == "error"]
        assert errors == []


def place(project, language, text):
    """Writes an example where it belongs, and returns what to validate."""
    if named := re.match(r"\{?# ((?:roles|inventories|playbooks)/\S+)", text):
        project.write(named[1], text)
        if named[1].endswith("engine.yml"):
            return project.write("t.json", json.dumps({"engine": named[1].split("/")[1], "model": "acme/chat"}))
    elif language == "ini" or text.startswith("all:"):
        project.playbook({"name": "chat", "hosts": "all", "template": "qwen3-8b-vllm.json"})
        return infdeploy.Fleet(project.write(f"inventories/example.{language}", text))
    elif text.startswith(("- ", "# ")):
        project.write("playbooks/site.yml", text)
    elif language in ("json", "toml") or text.startswith("servingcard"):
        return project.write(f"example.{language}", text)
    else:
        keys = yaml.safe_load(textwrap.dedent(text))
        project.playbook({"name": "chat", "hosts": "gpu", "template": "qwen3-8b-vllm.json", **keys})
    return infdeploy.Fleet("prod.yml")


def check_command_lines(text):
    for line in re.findall(r"(?:^|[$|&] )\s*infdeploy (.*)", text.replace("\\\n", ""), re.M):
        command, words = TOP_COMMAND, shlex.split(re.split(r" (?:>>?|&&|\|) ", line)[0], comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("infdeploy", words)


def check_python(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "infdeploy":
            assert hasattr(infdeploy, node.attr)
        elif isinstance(node, ast.ImportFrom):
            assert all(hasattr(importlib.import_module(node.module), one.name) for one in node.names)
