"""Arguments, variables and secrets reach the process byte for byte, through the real runtimes."""

import json

import pytest
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st

from tests.harness.replicas import KINDS, server, service_of

NASTY = [
    *("", " ", ";", "a;b", " ;c", "#", " # no comment", "\\", "\\\\", "a\\", "\\n", "\\x41", "\\\n", "\\$", "\\'"),
    *("%", "%n", "%%", "%z", "%(here)s", "$", "$$", "$HOME", "${HOME}", "${X:-y}", "$(id)", "`id`", "!!", "~", "*"),
    *("'", '"', "''", '""', "'\"'", '{"a":1}', '{"a": "b\\n\\"c\\"", "d": ["$x", "50%"]}', "{{ x }}", "{% raw %}"),
    *("\n", "a\nb\n", "\r", "\r\n", "\t", "\x01\x1b[31m\x7f", " lead", "trail ", "=", "a=b", "-", "--", "@x", "+x"),
    *("é", "日本語", "🙂", "\x85", "\xa0", "\u2028", "\ufeff", "no", "null", "010", "1e3", "22:22", "[a]", "&a", "- a"),
]
characters = st.characters(exclude_categories=("Cs", "Cn"), exclude_characters="\0")
texts = st.lists(st.sampled_from(NASTY) | st.text(characters, max_size=4), max_size=5).map("".join)


def unsafe(text):
    """As YAML that Jinja leaves alone."""
    return '!unsafe "' + "".join(f"\\U{ord(character):08x}" for character in text) + '"'


@pytest.mark.parametrize("kind", KINDS)
def test_any_text_arrives_unchanged(project, lab, hosts, kind):
    # A deploy takes seconds, so there are few examples and each is long.
    @settings(
        max_examples=4,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(texts, min_size=60, max_size=60))
    @example(NASTY)
    def deploy(values):
        secrets = {f"S{index}": value for index, value in enumerate(values) if value}
        keys = service_of(kind, lab, secrets={name: {"env": name} for name in secrets})
        lines = [f"  {key}: {json.dumps(value)}" for key, value in keys.items()]
        lines += ["  args:", *(f"    a{index}: {unsafe(value)}" for index, value in enumerate(values))]
        lines += ["  env:", *(f"    V{index}: {unsafe(value)}" for index, value in enumerate(values))]
        project.write("playbooks/site.yml", "-\n" + "\n".join(lines))

        project.run("up", env=secrets)

        seen = server(hosts[0])
        assert seen["argv"][3:] == [word for index, value in enumerate(values) for word in (f"--a{index}", value)]
        assert [seen["environ"].get(f"V{index}") for index in range(len(values))] == values
        assert {name: seen["environ"].get(name) for name in secrets} == secrets
        assert project.report("plan", env=secrets).column("action") == ["none"]

    deploy()
