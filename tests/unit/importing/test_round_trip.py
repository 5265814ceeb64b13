"""import(render(x)) keeps x's engine settings."""

import json
import shlex
import shutil
import tempfile
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import infdeploy
from infdeploy.findings import Findings
from infdeploy.importing.services.flags import is_flag
from infdeploy.planning.offline import plan_offline
from infdeploy.planning.rendering.role_files import RoleFiles
from infdeploy.project.loading import load_project
from tests.harness import effort
from tests.harness.project import CHECKOUT

CATALOGUE = sorted(
    str(path.relative_to(CHECKOUT / "templates"))
    for pattern in ("*.*", "*/inference.yaml")
    for path in (CHECKOUT / "templates").glob(pattern)
    if path.is_file()
)
# Where each keeps the command.
FORMS = {"unit": "*.service", "container": "*.service", "compose": "compose.yaml", "supervisor": "run.sh"}
# A distributed NInfer cannot run in a container.
CASES = [
    (template, form)
    for template in CATALOGUE
    for form in FORMS
    if form in ("unit", "supervisor") or "[distributed]" not in (CHECKOUT / "templates" / template).read_text()
]
TEXT = st.text("ab 1\"'\\$%{}#;:,=*~`é\n", min_size=1, max_size=12).map("x{}".format)


def release_of(folder):
    project = load_project(infdeploy.Fleet(folder.parent / "hosts.yml", folder / "playbooks/site.yml"), Findings())
    return plan_offline(project, RoleFiles(project.folders), Findings())[0].release


def settings_of(release):
    """Its words, in whatever order the flags come. JSON counts by its meaning."""
    groups = [[]]
    for word in release.argv[1:]:
        groups += [[]] if is_flag(word) else []
        groups[-1].append(json.dumps(json.loads(word), sort_keys=True) if word.startswith('{"') else word)
    config = release.config and tomllib.loads(release.config)
    return (
        Path(release.argv[0]).name,
        sorted(groups),
        config,
        release.bundle,
        release.image,
        release.port,
        len(release.gpus),
    )


def there_and_back(folder, template, form, extra=""):
    """The release of a service, and that of what is imported from its rendered files."""
    keys = {"name": "chat", "hosts": "all", "template": template}
    keys["runtime"] = form if form in ("compose", "supervisor") else "systemd"
    program = infdeploy.command(template)
    if form in ("unit", "supervisor"):
        keys["executable"] = f"/opt/engine/bin/{Path(program.argv[0]).name}"
    elif not program.image:
        keys["image"] = "registry.example.com/engine:1"
    (folder / "hosts.yml").write_text("all: {hosts: {gpu1: , gpu2: }}")
    (folder / "first/playbooks").mkdir(parents=True)
    (folder / "first/playbooks/site.yml").write_text(yaml.safe_dump([keys]) + extra)
    infdeploy.render(infdeploy.Fleet(folder / "hosts.yml", folder / "first/playbooks/site.yml"), folder / "out")
    original = release_of(folder / "first")
    [file] = (folder / "out/gpu1").rglob(FORMS[form])
    # Shipped files are no part of a preview.
    for module in (CHECKOUT / "templates" / template).parent.glob("scripts/*.py"):
        shutil.copy(module, file.parent)
    if original.config:
        # A host writes this one itself, with the key in it.
        (file.parent / "config.toml").write_text(original.config)
    infdeploy.import_servers(file, folder=folder / "second", name="chat")
    if form == "supervisor":
        with open(folder / "second/playbooks/site.yml", "a") as playbook:
            playbook.write("  runtime: supervisor\n")
    return original, release_of(folder / "second")


@pytest.mark.parametrize(("template", "form"), CASES)
def test_every_template_of_the_catalogue_comes_back(tmp_path, template, form):
    original, imported = there_and_back(tmp_path, template, form)
    assert settings_of(imported) == settings_of(original)
    assert imported.env == original.env


FLAGS = {
    "vllm": {"max-model-len": st.integers(1, 10**6), "enable-prefix-caching": st.booleans(), "chat-template": TEXT}
    | {"gpu-memory-utilization": st.floats(0.01, 1), "served-model-name": st.lists(TEXT, min_size=1, max_size=3)}
    | {"override-generation-config": st.dictionaries(TEXT, TEXT | st.integers() | st.booleans(), min_size=1)},
    "sglang": {"random-seed": st.integers(-9, 9), "served-model-name": TEXT, "disable-radix-cache": st.booleans()},
    "llama.cpp": {"mmap": st.booleans(), "flash-attn": st.booleans(), "temp": st.floats(0, 2), "grammar": TEXT},
    "tgi": {"max-total-tokens": st.integers(1, 10**5), "sharded": st.booleans(), "validation-workers": TEXT},
    "custom": {"reasoning": TEXT},
}


def untouched(value):
    return "!unsafe " + json.dumps(value, ensure_ascii=False)


@settings(max_examples=effort.examples(40), derandomize=True, deadline=None, database=None)
@given(st.sampled_from(CASES), st.data())
def test_whatever_a_service_lays_over_its_template_comes_back(case, data):
    template, form = case
    args = data.draw(st.fixed_dictionaries({}, optional=FLAGS.get(infdeploy.command(template).engine, {})))
    env = data.draw(st.dictionaries(st.sampled_from(["NCCL_DEBUG", "GREETING"]), TEXT))
    extra = f"  args: {untouched(args)}\n" if args else ""
    extra += f"  env: {untouched(env)}\n  port: {data.draw(st.integers(1024, 9000))}\n"
    with tempfile.TemporaryDirectory() as folder:
        original, imported = there_and_back(Path(folder), template, form, extra)
    assert settings_of(imported) == settings_of(original)
    assert imported.env == original.env


@pytest.mark.parametrize("template", [name for name in CATALOGUE if name.endswith(".json")])
def test_a_printed_command_comes_back_as_a_template_with_that_command(tmp_path, template):
    printed = infdeploy.command(template)
    report = infdeploy.import_servers(text=shlex.join(printed.argv), folder=tmp_path)
    assert sorted(infdeploy.command(report.files[0]).argv[1:]) == sorted(printed.argv[1:])
