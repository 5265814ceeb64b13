"""Reads the settings of `ansible.cfg` that apply to infdeploy, and the variables that stand in for them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from infdeploy.documents.reading import read_text
from infdeploy.documents.tree import Table
from infdeploy.findings import NOWHERE, Findings, Origin, bad_input

# Each setting's section, and the environment variable that wins over it.
_SETTINGS = {
    "inventory": ("defaults", "ANSIBLE_INVENTORY"),
    "remote_user": ("defaults", "ANSIBLE_REMOTE_USER"),
    "remote_port": ("defaults", "ANSIBLE_REMOTE_PORT"),
    "private_key_file": ("defaults", "ANSIBLE_PRIVATE_KEY_FILE"),
    "vault_password_file": ("defaults", "ANSIBLE_VAULT_PASSWORD_FILE"),
    "vault_identity_list": ("defaults", "ANSIBLE_VAULT_IDENTITY_LIST"),
    "ask_vault_pass": ("defaults", "ANSIBLE_ASK_VAULT_PASS"),
    "become": ("privilege_escalation", "ANSIBLE_BECOME"),
    "become_user": ("privilege_escalation", "ANSIBLE_BECOME_USER"),
    "become_method": ("privilege_escalation", "ANSIBLE_BECOME_METHOD"),
    "ssh_args": ("ssh_connection", "ANSIBLE_SSH_ARGS"),
    "ssh_common_args": ("ssh_connection", "ANSIBLE_SSH_COMMON_ARGS"),
    "ssh_extra_args": ("ssh_connection", "ANSIBLE_SSH_EXTRA_ARGS"),
}
# The settings that are a host variable's default as they stand.
_HOST_VARIABLES = {
    "remote_user": "ansible_user",
    "remote_port": "ansible_port",
    "ssh_args": "ansible_ssh_args",
    "ssh_common_args": "ansible_ssh_common_args",
    "ssh_extra_args": "ansible_ssh_extra_args",
}
_TRUE = ("y", "yes", "on", "1", "true", "t")


@dataclass(frozen=True)
class AnsibleConfig:
    """Holds the settings of `ansible.cfg` that apply to infdeploy."""

    # The text of each setting that is given.
    settings: Table = field(default_factory=Table)

    def is_on(self, name: str) -> bool:
        return self.settings.get(name, "").lower() in _TRUE

    def listed(self, name: str) -> list[str]:
        return [_unquoted(one.strip()) for one in self.settings.get(name, "").split(",") if one.strip()]

    def path(self, name: str, text: str | None = None) -> Path:
        """Resolves a setting, or a `text` in it, from the folder of the file that has it."""
        file = self.settings.origin_of(name).file
        given = (text or self.settings[name]).replace("{{CWD}}", os.getcwd())
        return Path(os.path.abspath((file.parent if file else Path()) / os.path.expanduser(os.path.expandvars(given))))

    def host_variables(self, findings: Findings) -> Table:
        """Returns the defaults that the settings give to every host's variables."""
        variables, origin_of = Table(), self.settings.origin_of
        for name in self.settings.keys() & _HOST_VARIABLES.keys():
            variables.put(_HOST_VARIABLES[name], self.settings[name], origin_of(name))
        if "private_key_file" in self.settings:
            key_file = str(self.path("private_key_file"))
            variables.put("ansible_ssh_private_key_file", key_file, origin_of("private_key_file"))
        # `become = false` is only the default of plays, which switch it on where they need root. So do we.
        if not self.is_on("become"):
            return variables
        if (method := self.settings.get("become_method", "sudo")).removeprefix("ansible.builtin.") != "sudo":
            message = f"infdeploy becomes root only with sudo, so become by {method} is ignored"
            findings.warn("ignored-setting", message, "allow sudo, or log in as root", origin_of("become_method"))
            return variables
        variables.put("ansible_become", True, origin_of("become"))
        if "become_user" in self.settings:
            variables.put("ansible_become_user", self.settings["become_user"], origin_of("become_user"))
        return variables


def read_ansible_config(findings: Findings) -> AnsibleConfig:
    path = next((one for one in _places(findings) if os.path.isfile(one) and os.access(one, os.R_OK)), None)
    settings = _read_file(path) if path else Table()
    for name, (_, variable) in _SETTINGS.items():
        if os.environ.get(variable):
            settings.put(name, os.environ[variable], NOWHERE)
    return AnsibleConfig(settings)


def _places(findings: Findings) -> Iterator[Path]:
    """Lists where Ansible looks. Only the first file that it finds counts."""
    if named := os.environ.get("ANSIBLE_CONFIG"):
        path = Path(os.path.expanduser(os.path.expandvars(named)))
        yield path / "ansible.cfg" if path.is_dir() else path
    here = Path("ansible.cfg")
    if here.exists() and os.stat(".").st_mode & stat.S_IWOTH:
        message = "the file is ignored, as in Ansible, because anyone may write to its folder"
        findings.warn("ignored-file", message, "run `chmod o-w .`, or name it in ANSIBLE_CONFIG", Origin(here))
    else:
        yield here
    yield Path(os.path.expanduser("~/.ansible.cfg"))
    yield Path("/etc/ansible/ansible.cfg")


def _read_file(path: Path) -> Table:
    import configparser  # Most projects have no such file.

    text, settings = read_text(path), Table()
    parser = configparser.ConfigParser(inline_comment_prefixes=(";",), interpolation=None)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        # The parser's own words quote the line, which may hold a token.
        line = getattr(error, "lineno", None) or getattr(error, "errors", [[None]])[0][0]
        is_repeat = isinstance(error, configparser.DuplicateOptionError | configparser.DuplicateSectionError)
        message = "this is written twice" if is_repeat else "this is no setting in a section"
        raise bad_input(
            "syntax", message, "write each `name = value` once, under its [section]", Origin(path, line)
        ) from None
    lines = text.split("\n")
    for name, (section, _) in _SETTINGS.items():
        if value := _unquoted(parser.get(section, name, fallback="")):
            numbers = (at for at, one in enumerate(lines, 1) if re.match(rf"\s*{name}\s*[=:]", one, re.IGNORECASE))
            settings.put(name, value, Origin(path, next(numbers, None)))
    return settings


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
