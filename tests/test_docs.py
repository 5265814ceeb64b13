"""The manual keeps in step with the schemas, the commands and itself."""

import json
import re

import pytest
import typer

import infdeploy
from infdeploy.cli.commands import app
from tests.support import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def named_in(page):
    return set(re.findall(r"`([a-z_]+)[ `]", (CHECKOUT / "docs" / page).read_text()))


def definitions(schema):
    return json.loads((CHECKOUT / f"schemas/{schema}.schema.json").read_text())["$defs"]


def test_every_key_variable_and_command_is_documented():
    playbook = definitions("playbook")
    service = playbook["service"]["properties"]
    assert {*service, *service["install"]["properties"], *playbook["readiness"]["properties"]} <= named_in(
        "playbook.md"
    )
    assert set(definitions("inventory")["variables"]["properties"]) <= named_in("hosts.md")
    assert set(typer.main.get_command(app).commands) <= named_in("commands.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", ["README.md", "docs/playbook.md", "docs/placement.md"])
def test_example_playbooks_are_valid(offline, page):
    [example] = re.findall(r"```yaml\n(.*?)```", (CHECKOUT / page).read_text(), re.DOTALL)
    offline.write("inventories/prod.yml", {"gpu": {"hosts": {"gpu1": None}}})
    offline.write("playbooks/site.yml", example)
    assert infdeploy.validate(infdeploy.Fleet("prod.yml")).findings == ()
