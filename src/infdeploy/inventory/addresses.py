"""Expands an inventory's host entries, such as `gpu[01:04].example.com:2222` and `[2001:db8::1]:22`."""

from __future__ import annotations

import ipaddress
import itertools
import math
import re
import string

from infdeploy.documents.text import quoted
from infdeploy.findings import BadInput, Origin, bad_input

MAX_HOSTS = 100_000
MAX_ENTRY_LENGTH = 1000
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")

_RANGE = re.compile(r"\[([^\[\]]*)\]")
_DIGITS = re.compile(r"[0-9]{1,18}")
_RANGE_FORMS = "write a range as [01:04], [a:d] or, with a stride, [0:8:2]"


def expand(entry: str, origin: Origin) -> tuple[list[str], int | None]:
    """Returns the host names that an entry stands for, and its port."""
    if len(entry) > MAX_ENTRY_LENGTH:
        raise bad_input("bad-host", f"a host is longer than {MAX_ENTRY_LENGTH} characters", "shorten it", origin)
    if "=" in entry:
        # Not quoted, because what follows the "=" may be a password.
        fix = 'in YAML, write variables below the host as "name: value"; in INI, after the host or in [group:vars]'
        raise bad_input("bad-host", "a variable stands where a host name should", fix, origin)
    if not entry or not entry.isprintable() or entry.startswith("-") or re.search(r"[ /`]", entry):
        fix = 'write one host on each line, without spaces, "/" or a leading "-"'
        raise bad_input("bad-host", f"{quoted(entry)} is not a host name", fix, origin)
    host, port = split_port(entry)
    if port is not None and not 1 <= port <= 65535:
        raise bad_input("bad-host", f"{quoted(entry)} has no valid port", "use a port from 1 to 65535", origin)
    if not _is_one_address(host):
        fix = f"write HOST, HOST:PORT or [IPV6]:PORT; {_RANGE_FORMS}"
        raise bad_input("bad-host", f"{quoted(entry)} has a stray colon or bracket", fix, origin)

    # Splitting on a group puts the ranges at the odd positions.
    parts = [_steps(part, origin) if index % 2 else [part] for index, part in enumerate(_RANGE.split(host))]
    if math.prod(map(len, parts)) > MAX_HOSTS:
        raise too_many_hosts(origin)
    return ["".join(pieces) for pieces in itertools.product(*parts)], port


def split_port(entry: str) -> tuple[str, int | None]:
    host, _, port = entry.rpartition(":")
    if host and _DIGITS.fullmatch(port):
        if host[0] + host[-1] == "[]" and _is_one_address(host[1:-1]):
            return host[1:-1], int(port)
        if ":" not in _RANGE.sub("0", host):
            return host, int(port)
    return entry, None


def is_ipv6(host: str) -> bool:
    try:
        ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return True


def too_many_hosts(origin: Origin) -> BadInput:
    return bad_input("too-large", f"the inventory has more than {MAX_HOSTS:,} hosts", "check the ranges", origin)


def _is_one_address(host: str) -> bool:
    sample = _RANGE.sub("0", host)
    return bool(re.fullmatch(r"[^:\[\]]+", sample)) or is_ipv6(sample)


def _steps(bounds: str, origin: Origin) -> list[str]:
    def bad(cause: str, fix: str = _RANGE_FORMS) -> BadInput:
        return bad_input("bad-range", f"the range {quoted(f'[{bounds}]')} {cause}", fix, origin)

    if is_ipv6(bounds):
        raise bad("is an IPv6 address", "remove the brackets, or add :PORT after them")
    if bounds.count(":") not in (1, 2):
        raise bad("needs a start and an end with a colon between")
    first, last, stride = [*bounds.split(":"), "1"][:3]
    first = first or "0"
    if not _DIGITS.fullmatch(stride) or int(stride) == 0:
        raise bad("needs a stride of 1 or more")

    if re.fullmatch("[a-zA-Z]:[a-zA-Z]", f"{first}:{last}"):
        letters = string.ascii_letters
        steps = list(letters[letters.index(first) : letters.index(last) + 1 : int(stride)])
    elif _DIGITS.fullmatch(first) and _DIGITS.fullmatch(last):
        width = len(first) if first.startswith("0") else 1
        if width > 1 and len(last) != width:
            raise bad("has a padded start and an end of another width", "give both the same number of digits")
        numbers = range(int(first), int(last) + 1, int(stride))
        if len(numbers) > MAX_HOSTS:
            raise too_many_hosts(origin)
        steps = [str(number).zfill(width) for number in numbers]
    else:
        raise bad("needs two numbers or two single letters")
    if not steps:
        raise bad("ends before it starts", "swap the two")
    return steps
