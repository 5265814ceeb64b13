"""The source's regular expressions mean the same on every Python that infdeploy supports."""

import re

from tests.harness.project import CHECKOUT


def test_no_group_is_repeated_possessively():
    """Before 3.11.5, as in Debian 12, `(...)*+` keeps what a failed last try had matched. `(?>(...)*)` is right."""
    sources = (CHECKOUT / "src").rglob("*.py")
    assert [path.name for path in sources if re.search(r"(?<!\\)\)[*+?]\+", path.read_text())] == []
