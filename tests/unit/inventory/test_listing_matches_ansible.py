import json
from pathlib import Path

import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.harness import effort
from tests.harness.real_ansible import as_json, load, real_listing, write

YAML_INVENTORY = """
    all:
      hosts:
        lonely:
        also-grouped:
      vars: {level: all, ansible_user: deploy, role_name: reserved}
      children:
        gpu:
          vars: &common {level: gpu, mapping: {a: 1}}
          children:
            h100:
              hosts:
                gpu[01:04].example.com:2222:
                rack[a:e:2]-[8:10]: {own: 1}
                node[:2]:
              vars: {<<: *common, mapping: {b: 2}}
            a100: {hosts: also-grouped}
            empty:
    first: {hosts: {tie: }, vars: {winner: first, ansible_group_priority: 5}}
    second: {hosts: {tie: }, vars: {winner: second}, children: a100}
    addresses:
      hosts:
        192.0.2.[1:2]:
        2001:db8::1:
        2001:db8::[a:c]:
        "[2001:db8::2]:2200":
        "[192.0.2.9]:23":
        bücher:
    scalars:
      hosts:
        typed:
          values: [no, On, y, 010, 0o17, 0x1f, 1_000, 1e3, 1.0e+3, 22:22, 1.10, ~, "", .inf, 2025-01-01, !!str 1]
          moment: 2025-01-01 10:00:00+02:00
          jinja: "{{ never | evaluated }}"
          raw: !unsafe "{{ raw }}"
          tree: !unsafe {list: ["{{ a }}", plain, 1]}
          number: !unsafe 12
          hidden: !vault |
            $ANSIBLE_VAULT;1.1;AES256
            6162
"""

INI_INVENTORY = r"""
    ; a comment
    early ansible_host=192.0.2.1
    moved

    [site:children]  # named before they are declared
    late
    web

    [web:vars]
    number = 1.10
    commented = 5 # five
    text = two words # kept
    quoted = "5"
    list = [1, 'a', {'b': None}, (2, -3)]
    pair = 0,1
    jinja = {{ name }}
    empty =
    equation = a=b

    [web]
    web[1:3]:2222 a=1 b="two words" c=True d=true e=010 f='"7"' g=1e3 h=0x10 i=... j=a\ b # comment
    moved path='C:\new' bytes="b'x'" none=None
    [2001:db8::1]:22

    [late:hosts]
    web2 a=2

    [all:vars]
    ansible_user=deploy

    [nobody]
"""


def assert_matches(folder, *sources, playbook_folder=None):
    inventory, findings = load(folder, *sources, playbook_folder=playbook_folder)
    assert [str(finding) for finding in findings if finding.severity == "error"] == []
    options = [f"--playbook-dir={playbook_folder}"] if playbook_folder else []
    assert as_json(inventory.listing()) == as_json(real_listing(folder, sources, "--list", *options))
    return inventory


def test_yaml(tmp_path):
    write(tmp_path, {"prod.yml": YAML_INVENTORY})
    inventory = assert_matches(tmp_path, "prod.yml")
    for name in ("typed", "localhost"):
        ours, real = inventory.host_listing(name), real_listing(tmp_path, ["prod.yml"], "--host", name)
        assert bool(ours.pop("ansible_python_interpreter", None)) == bool(real.pop("ansible_python_interpreter", None))
        assert as_json(ours) == as_json(real)


def test_ini(tmp_path):
    write(tmp_path, {"hosts": INI_INVENTORY})
    assert_matches(tmp_path, "hosts")


def test_a_folder_is_read_in_order_without_its_ignored_files(tmp_path):
    ignored = [".hidden", "a~", "a.bak", "a.cfg", "a.md", "a.orig", "a.retry", "a.txt", "vars_plugins/a"]
    write(tmp_path / "inventory", dict.fromkeys(ignored, "ignored"))
    variables = {"big": 1e3, "raw": {"__ansible_unsafe": "{{ a }}"}}
    files = {
        "10-first.ini": "[web]\none order=ini\ntwo",
        "9-second": "web: {hosts: {one: {order: yaml}}}",
        "Nested/more.json": json.dumps({"db": {"hosts": {"three": variables}}}),
        "Nested/group_vars/db.yml": "unread: true",
        "parents.ini": "[site:children]\nweb\ndb",
        "empty.yml": "",
        "group_vars/site": "from: site",
    }
    write(tmp_path / "inventory", files)
    assert_matches(tmp_path, "inventory")


def test_each_layer_of_variables_beats_the_ones_before_it(tmp_path):
    layers = [
        "all",
        "parent",
        "child",
        "one/group_vars/all.yml",
        "two/group_vars/all/a.yml",
        "two/group_vars/all/b/c",
        "play/group_vars/all.json",
        "one/group_vars/parent.yaml",
        "one/group_vars/child",
        "two/group_vars/parent.yml",
        "play/group_vars/parent.yml",
        "host",
        "one/host_vars/gpu1.example.com",
        "two/host_vars/gpu1.example.com/main.yml",
        "play/host_vars/gpu1.example.com.yml",
    ]
    written = {layer: {f"v{n}": layer for n in range(index, len(layers))} for index, layer in enumerate(layers)}
    child = {"vars": written["child"], "hosts": {"gpu1.example.com": written["host"]}}
    groups = {"all": {"vars": written["all"]}, "parent": {"vars": written["parent"], "children": {"child": child}}}
    files = {layer: json.dumps(variables) for layer, variables in written.items() if "/" in layer}
    unread = ["one/group_vars/child.yml", "two/group_vars/all/z.txt", "two/group_vars/all/z.d/a", "one/host_vars/x"]
    write(tmp_path, {**files, **dict.fromkeys(unread, "unread: 1"), "one/a.json": json.dumps(groups), "two/b": "x1"})

    inventory = assert_matches(tmp_path, "one/a.json", "two", playbook_folder=tmp_path / "play")
    assert list(inventory.hosts["gpu1.example.com"].variables.values()) == layers


def test_a_list_of_hosts(tmp_path):
    inventory, _ = load(Path(), "gpu1,gpu2:2222,")
    assert inventory.listing() == real_listing(tmp_path, ["gpu1,gpu2:2222,"], "--list")


VARIABLES = st.dictionaries(st.sampled_from("xyz"), st.integers(0, 99) | st.booleans() | st.just({"k": [1]}))
HOST_ENTRIES = st.sampled_from(["1", "2", "3", "[1:2]", "[01:05:2]", "[a:c]", "2:2222"])
GROUPS = st.fixed_dictionaries(
    {
        "hosts": st.dictionaries(HOST_ENTRIES, VARIABLES, max_size=3),
        "vars": VARIABLES,
        "priority": st.integers(0, 2),
        "children": st.lists(st.integers(0, 4), unique=True, max_size=3),
        "group_vars": VARIABLES,
    }
)
FLEETS = st.tuples(st.lists(GROUPS, min_size=5, max_size=5), st.permutations("abcde"), st.permutations(range(5)))


def files_of(prefix, fleet, as_ini):
    groups, letters, order = fleet
    names = [f"{prefix}_{letter}" for letter in letters]
    files, document, lines = {}, {}, []
    for index in order:
        name, group = names[index], groups[index]
        # Children come later in the list, which rules out cycles.
        children = [names[child] for child in group["children"] if child > index]
        hosts = {f"{prefix}-{entry}": variables for entry, variables in group["hosts"].items()}
        variables = {**group["vars"], "ansible_group_priority": group["priority"]}
        files[f"group_vars/{name}.yml"] = yaml.safe_dump(group["group_vars"])
        document[name] = {"children": dict.fromkeys(children), "hosts": hosts, "vars": variables}
        lines += [f"[{name}:vars]", *(f"{key}={value}" for key, value in variables.items())]
        lines += [f"[{name}:children]", *children, f"[{name}]"]
        lines += [" ".join([host, *(f'{key}="{value}"' for key, value in own.items())]) for host, own in hosts.items()]
    return {**files, prefix: "\n".join(lines) if as_ini else yaml.safe_dump(document, sort_keys=False)}


def test_generated_inventories(tmp_path):
    """The fleets share no names, so one run of Ansible answers for all of them."""
    fleets = []

    @settings(max_examples=effort.examples(60), derandomize=True, database=None, deadline=None, phases=[Phase.generate])
    @given(FLEETS, st.booleans())
    def write_fleet(fleet, as_ini):
        write(tmp_path / "inventory", files_of(f"f{len(fleets)}", fleet, as_ini))
        fleets.append(fleet)

    write_fleet()
    assert len(assert_matches(tmp_path, "inventory").hosts) > len(fleets)
