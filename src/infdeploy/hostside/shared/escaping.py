"""Escapes text for each place that it is written to, so that it reaches the process unchanged."""

from __future__ import annotations

import re
import shlex

_PLAIN = r"[A-Za-z0-9_./:=,+@-]+"
_CONTROL = r"[\x00-\x1f\x7f]"
# What YAML would fold, take for a line break, or refuse inside double quotes.
_NOT_YAML_TEXT = "[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]"


def _backslashed(text: str, specials: str) -> str:
    return "".join("\\" + character if character in specials else character for character in text)


def unit_text(text: str) -> str:
    """Escapes a unit setting that takes no quotes, such as a path."""
    return text.replace("%", "%%")


def unit_word(text: str) -> str:
    """Escapes one word of a unit setting that takes quotes, such as `Environment=`."""
    if re.fullmatch(_PLAIN, text):
        return text
    return '"' + re.sub(_CONTROL, lambda found: f"\\x{ord(found[0]):02x}", unit_text(_backslashed(text, '\\"'))) + '"'


def unit_argument(text: str) -> str:
    """Escapes one argument of `ExecStart=`, where systemd also expands `$`."""
    return unit_word(text.replace("$", "$$"))


def systemd_env_value(text: str) -> str:
    """Escapes a value in an `EnvironmentFile=`. A line break stands for itself there."""
    return '"' + _backslashed(text, '\\"`$') + '"'


def yaml_text(text: str) -> str:
    """Escapes a YAML scalar. It is always quoted, as YAML 1.1 and 1.2 disagree on what looks like a number."""
    return '"' + re.sub(_NOT_YAML_TEXT, lambda found: f"\\u{ord(found[0]):04x}", _backslashed(text, '\\"')) + '"'


def compose_value(text: str) -> str:
    return yaml_text(text.replace("$", "$$"))


def compose_env_value(text: str) -> str:
    """Escapes a value in a compose `env_file`."""
    return '"' + _backslashed(text, '\\"').replace("$", "$$").replace("\n", "\\n").replace("\r", "\\r") + '"'


def haproxy_word(text: str) -> str:
    """Escapes one argument in HAProxy's configuration, other than a log format."""
    return text if re.fullmatch(_PLAIN, text) else "".join(f"\\x{byte:02x}" for byte in text.encode())


def shell_word(text: str) -> str:
    return shlex.quote(text)


def supervisor_text(text: str) -> str:
    """Escapes a path in supervisord's configuration.

    That format cannot hold all text, so arguments go in a shell script.
    """
    return text.replace("%", "%%")


def lua_text(text: str) -> str:
    plain = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 ./_-:@"
    return (
        '"' + "".join(chr(byte) if byte in plain else f"\\{byte:03}" for byte in text.encode("utf-8", "replace")) + '"'
    )
