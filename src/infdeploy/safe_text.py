"""Makes text from hosts and files safe to show."""

from __future__ import annotations

import re

_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Returns the text as one line, without colour codes and with every control character spelt out."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], _COLOUR_CODE.sub("", text))
