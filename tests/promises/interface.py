"""Lists, a line for each, the parts of the interface of whichever infdeploy can be imported.

Usage: interface.py FOLDER. It writes a project there, and deploys the stand-in engine on this machine for a moment.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
from pathlib import Path
from unittest import mock

import jinja2
import typer

import infdeploy
import infdeploy.cli
import infdeploy.tasks
from tests.promises.support import Project, local_service

SOURCE = Path(infdeploy.__file__).parent
TOP = SOURCE.parents[1]
# These take a finding's code as their first argument or, after a severity, their second.
REPORTERS = re.compile(r"error|warn|bad_input|HostError|HostFailure|Finding|Trouble|cls|_?refuse|_?report")
CODE = re.compile(r"(?!error$|warning$)[a-z]+(-[a-z]+)*")


def commands():
    modules = [one.name for one in pkgutil.iter_modules(infdeploy.cli.__path__, "infdeploy.cli.")]
    apps = [one for name in modules for one in vars(importlib.import_module(name)).values()]
    waiting = [("infdeploy", one) for one in map(typer.main.get_command, filter(_is_app, apps)) if _is_top(one)]
    while waiting:
        name, command = waiting.pop()
        yield f"command {name}"
        for one in command.params:
            if one.param_type_name == "option":
                kind = "switch" if one.is_flag or one.count else "option"
                yield from (f"{kind} {name} {spelling}" for spelling in (*one.opts, *one.secondary_opts))
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        yield from (f"argument {name} {position + 1}" for position in range(len(arguments)))
        waiting += [(f"{name} {inner}", one) for inner, one in getattr(command, "commands", {}).items()]


def _is_app(value):
    return isinstance(value, typer.Typer)


def _is_top(command):
    return "up" in getattr(command, "commands", {})


def python_api():
    for name in infdeploy.__all__:
        value = getattr(infdeploy, name)
        yield f"python {name}"
        if inspect.isfunction(value) or dataclasses.is_dataclass(value):
            yield from _parameters(f"python {name}", value)
        if inspect.isclass(value):
            inherited = dir(Exception) + dir(tuple)
            yield from (f"python {name}.{one}" for one in dir(value) if one[0] != "_" and one not in inherited)
    for name, task in vars(infdeploy.tasks).items():
        if type(task).__name__ == "Task":
            yield from (f"task {name} {argument.name}" for argument in task.get_arguments())


def _parameters(prefix, function):
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        yield f"{prefix}({one.name})"
        if one.kind == one.POSITIONAL_OR_KEYWORD:
            yield f"{prefix}({one.name}) at {position}"
        if one.default is not one.empty:
            yield f"{prefix}({one.name}) is optional"


def _nodes():
    return [node for path in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


def reported_codes():
    """Lists the codes that the source passes to something that reports a finding."""
    for node in _nodes():
        words = []
        if isinstance(node, ast.Call) and REPORTERS.fullmatch(getattr(node.func, "attr", getattr(node.func, "id", ""))):
            words = [one for one in node.args[:1] if getattr(one, "value", "") not in ("error", "warning")]
            words = (words or node.args[1:2]) + [one for one in node.args[3:4] if isinstance(one, ast.Constant)]
            if getattr(node.func, "id", "").endswith("refuse"):
                # Some of these take a key of the playbook first.
                words = [one for one in words if "-" in str(getattr(one, "value", ""))]
        elif isinstance(node, ast.Yield) and isinstance(node.value, ast.Tuple) and len(node.value.elts) == 3:
            words = [one for one in node.value.elts[:1] if "-" in str(getattr(one, "value", ""))]
        for word in (inner for one in words for inner in ast.walk(one) if not isinstance(one, ast.Subscript)):
            if isinstance(word, ast.Constant) and CODE.fullmatch(str(word.value)):
                yield word.value


def possible_codes():
    """Lists every text in the source that could be a code, however it is reported."""
    yield from (str(node.value) for node in _nodes() if isinstance(node, ast.Constant))


def schema_keys():
    for path in (TOP / "schemas").glob("*.schema.json"):
        yield from _keys_of(json.loads(path.read_text()), path, f"key {path.name.partition('.')[0]} ", ())


def _keys_of(schema, file, prefix, followed):
    if not isinstance(schema, dict):
        return
    if (reference := schema.get("$ref")) and reference not in followed:
        other, _, pointer = reference.partition("#")
        target = json.loads((file.with_name(other) if other else file).read_text())
        for part in pointer.split("/")[1:]:
            target = target[part]
        yield from _keys_of(target, file.with_name(other) if other else file, prefix, (*followed, reference))
    yield from (f"{prefix} = {json.dumps(value)}" for value in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"{prefix}.{name}"
        yield from _keys_of(inner, file, f"{prefix}.{name}", followed)
    for keyword in ("items", "additionalProperties"):
        yield from _keys_of(schema.get(keyword), file, f"{prefix}.*", followed)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ()), schema.get("then")):
        yield from _keys_of(inner, file, prefix, followed)
    if not followed and prefix.endswith(" ") and "variables" in schema.get("$defs", {}):
        yield from _keys_of(schema["$defs"]["variables"], file, f"{prefix}variables", followed)


def roles(project):
    """Lists the roles' files with their blocks, and the variables and filters that each is rendered with."""
    for path in (TOP / "roles").glob("*/*.*"):
        name = path.relative_to(TOP / "roles")
        yield f"role {name}"
        yield from (f"block {name} {block}" for block in re.findall(r"\{% block (\w+)", path.read_text()))
    yield from (f"template {path.name}" for path in (TOP / "templates").iterdir())
    seen, render = [], jinja2.Template.render

    def noting(template, *given, **named):
        if template.name:
            seen.append((template, dict(*given, **named)))
        return render(template, *given, **named)

    base = {"name": "chat", "hosts": "all", "template": "qwen3-8b-vllm.json", "api_key": {"env": "KEY"}}
    project.inventory({"gpu1": {"ansible_host": "192.0.2.1"}, "gpu2": {"ansible_host": "192.0.2.2"}})
    for keys in (
        {"gateway": {"type": "sglang"}, "template": "llama-3.1-8b-sglang.json"},
        {"gateway": {"runtime": "compose"}, "runtime": "compose", "nodes": 2, "args": {"tp": 2}},
        {"gateway": {"runtime": "supervisor", "type": "sglang"}, "runtime": "supervisor", "executable": "/opt/vllm"},
    ):
        project.playbook(base | keys)
        with mock.patch.object(jinja2.Template, "render", noting):
            infdeploy.validate(infdeploy.Fleet(project.folder / "inventories/prod.yml"))
    for template, variables in seen:
        yield from (f"filter {name}" for name in template.environment.filters.keys() - jinja2.filters.FILTERS.keys())
        for name, value in variables.items():
            inner = vars(value) if dataclasses.is_dataclass(value) else value
            has_fields = isinstance(inner, dict) and name not in ("env", "files")
            yield f"variable {template.name} {name}"
            yield from (f"variable {template.name} {name}.{field}" for field in (inner if has_fields else ()))


def key_paths(value, prefix=""):
    """Lists the keys in a JSON document, each with those above it."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict) and prefix not in (".env", ".assumptions", ".boot_commands"):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(item, f"{prefix}.{key}")


def json_keys(project):
    def keys_of(*words):
        outcome = project.execute(["infdeploy", *words, "--json"])
        assert outcome.status in (0, 1, 2, 3), outcome.output
        name = " ".join(words[:2]) if words[0] == "templates" else words[0]
        return [f"json {name} {path}" for path in key_paths(outcome.json)]

    state, fleet = project.folder / "state", ("-i", "prod.yml")
    project.inventory(
        {"localhost": None}, ansible_connection="local", infdeploy_runtime="supervisor", infdeploy_root=str(state)
    )
    service = local_service(checks=[{"prompt": "The capital of France?", "expect": "Paris"}])
    found = []
    try:
        for version in ("1", "2"):
            project.playbook({**service, "env": {"VERSION": version}})
            found += keys_of("plan", *fleet) + keys_of("drift", *fleet) + keys_of("up", *fleet)
        for command in ("health", "history", "logs", "rollback", "restart", "validate", "gc", "lock"):
            found += keys_of(command, *fleet)
        found += keys_of("render", *fleet, "-o", "preview")
        found += keys_of(
            "bench", *fleet, "--runs", "2", "--output-tokens", "8", "--max-concurrency", "2", "--duration", "2"
        )
    finally:
        found += keys_of("down", *fleet, "--yes")
    found += keys_of("health", *fleet)
    project.write("serve.sh", "vllm serve acme/chat")
    shape = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "max_position_embeddings": 2048}
    project.write("model/config.json", json.dumps({"model_type": "llama", "vocab_size": 1000, **shape}))
    project.write("model/model.safetensors.index.json", '{"metadata": {"total_size": 1000000}, "weight_map": {}}')
    for words in (
        ("init", "new"),
        ("import", "serve.sh", "-o", "imported"),
        ("command", "qwen3-8b-vllm.json"),
        ("fit", "--model", "model", "--gpu", "h100"),
        ("templates", "list"),
        ("templates", "info", "qwen3-8b-vllm.json"),
        ("validate", "absent.json"),
    ):
        found += keys_of(*words)
    return found


if __name__ == "__main__":
    project = Project(Path(sys.argv[1]))
    codes = [f"code {code}" for code in reported_codes()]
    print("\n".join(sorted({*commands(), *python_api(), *schema_keys(), *roles(project), *json_keys(project), *codes})))
