"""Secrets are read back from the private files of every runtime as they were written, or not at all."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from infdeploy.hostside.rebuilding import secret_values
from infdeploy.hostside.shared.layout import API_KEY, Layout
from infdeploy.hostside.state.secrets import Secrets
from tests.harness import effort

VALUES = st.text("aZ0 $'\"\\`\n\r=#%é", min_size=1) | st.just('x\nexport B=y\nB="z"\n')
KEYS = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1)
ROUTES = {
    "variable": ({"env": "API_KEY"}, None),
    "yaml": ({"config_flag": "config", "config_key": "api-key"}, None),
    "toml": ({"config_flag": "config", "config_key": "server.api_key"}, 'api_key = "no"\n[server]\nport = 1\n'),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("runtime", ["systemd", "compose", "supervisor"])
def test_files_give_their_secrets_back_and_never_half_of_one(tmp_path, monkeypatch, runtime, route):
    monkeypatch.setattr(secret_values, "_of_process", lambda *_: {})
    layout, (api_key, config) = Layout(str(tmp_path)), ROUTES[route]
    release = {"name": "r", "runtime": runtime, "account": None, "secrets": ["A", "B"], "api_key": api_key}
    release["config"] = config
    Path(layout.replica("r")).mkdir(parents=True)

    @settings(max_examples=effort.examples(100), derandomize=True, deadline=None)
    @given(VALUES, VALUES, KEYS, st.floats(0, 1))
    def check(first, second, key, share):
        secrets = Secrets(layout, "r")
        secrets.merge({"A": first, "B": second, API_KEY: key})
        for kept in (1, share):
            for path, file in secrets.files(release).items():
                Path(path).write_bytes(file.content[: int(len(file.content) * kept)].encode())
            found = secret_values.secrets_in_use(layout, release)
            assert found == secrets.values if kept == 1 else found.items() <= secrets.values.items()

    check()
