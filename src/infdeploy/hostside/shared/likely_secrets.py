"""Recognises secrets that infdeploy was never given, by their name and their look.

A doubtful one counts as a secret.
"""

from __future__ import annotations

import re

MASK = "[secret]"
_NAME = (
    r"(^|_)((?<!PER_)(?<!EOS_)(?<!BOS_)(?<!PAD_)(?<!FIRST_)(?<!INTER_)TOKEN|\w*API_?KEYS?|KEY|PASSWORD|PASSWD|PASS|"
    r"PASSPHRASE|SECRET|CREDENTIALS?|AUTH|AUTHORIZATION|HFTOKEN|DSN)(_?\d+)?$|ACCESS_KEY|(^|_)SECRET_|_HEADERS$|._PWD$"
)
# Each has what comes before the secret as its group.
_LOOK = (
    r"()(?:\bhf_[A-Za-z0-9]{20,}|\b(?:sk|nvapi|glpat)-[\w-]{16,}|\bgh[ps]_\w{20,}|\bAKIA[A-Z0-9]{16})|"
    r"(://[^/\s:@]*:)[^/\s@]+(?=@)|(\bBearer )[^\s\"']+|([?&](?:token|key|sig|X-Amz-Signature)=)\w[^\s&\"']*"
)
_SETTING = r"""(?<![\w.-])(?:(--[\w.-]+)["']?(?:=|,? +)|([\w.-]+)["']?[ \t]*[=:][ \t]*)(?=\S)"""


def is_secret_name(name: str) -> bool:
    return bool(re.search(_NAME, re.sub(r"[-.]", "_", name).upper()))


def looks_secret(text: str) -> bool:
    return bool(re.search(rf"{_LOOK}|--(api[-_]key|hf[-_]token)[ =]\S|PRIVATE KEY-----", text))


def mask_likely_secrets(text: str) -> str:
    """Masks each likely secret, up to the next flag or the line's end, since quoting differs from file to file."""
    lines, is_in_list = [], False
    for line in text.split("\n"):
        # A stack has each word of a command on a line of its own.
        item = re.fullmatch(r"""([-+ ]? +- )["']?(.*?)["']?""", line)
        if item and is_in_list and not item[2].startswith("--"):
            lines.append(item[1] + MASK)
            continue
        is_in_list = bool(item and item[2].startswith("--") and is_secret_name(item[2]))
        lines.append(re.sub(_LOOK, lambda found: "".join(filter(None, found.groups())) + MASK, _mask_settings(line)))
    return "\n".join(lines)


def _mask_settings(line: str) -> str:
    for found in re.finditer(_SETTING, line):
        if is_secret_name(found[1] or found[2]) and not line.startswith("--", found.end()):
            _, gap, rest = line[found.end() :].partition(" --")
            return line[: found.end()] + MASK + _mask_settings(gap + rest)
    return line
