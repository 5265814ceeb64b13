"""Nothing leaves the interface that was released. Adding to it is free."""

import pytest

from tests.promises import interface
from tests.promises.support import RECORDED

RELEASED = (RECORDED / "interface.txt").read_text().splitlines()


def lost(kinds, present):
    promised = {line for line in RELEASED if line.split()[0] in kinds}
    assert promised
    return sorted(promised - set(present))


def test_commands_and_options():
    assert lost(("command", "option", "switch", "argument"), interface.commands()) == []


def test_the_python_api_and_the_tasks():
    assert lost(("python", "task"), interface.python_api()) == []


def test_the_keys_of_files():
    assert lost(("key",), interface.schema_keys()) == []


def test_finding_codes():
    assert lost(("code",), (f"code {text}" for text in interface.possible_codes())) == []


def test_roles_and_their_variables(offline):
    assert lost(("role", "block", "variable", "filter", "template"), interface.roles(offline)) == []


@pytest.mark.usefixtures("local")
def test_json_keys(offline):
    assert lost(("json",), interface.json_keys(offline)) == []
