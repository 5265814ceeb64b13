import cProfile
import json
import pstats
import random

import pytest

from infdeploy.documents.schema import check
from infdeploy.findings import Findings, Origin
from tests.harness import effort
from tests.harness.real_ansible import load, write
from tests.unit.inventory.test_listing_matches_ansible import INI_INVENTORY, YAML_INVENTORY


@pytest.mark.parametrize(
    ("name", "text", "line", "expected"),
    [
        ("a.yml", "all:\n  host: {a: }", 2, 'unknown key "host" in "all"; did you mean "hosts"?'),
        ("a.yml", "all:\n  children:\n    web:\n      var: {}", 4, 'did you mean "vars"?'),
        ("a.yml", "all:\n  gpu1:", 2, 'a group holds only "hosts", "vars" and "children"'),
        ("a.yml", "all:\n  hosts:\n    - a", 2, "with no dash before it"),
        ("a.yml", "all:\n  hosts:\n    a: 192.0.2.1", 3, "write the host's variables below it"),
        ("a.yml", "all:\n  hosts:\n    a\n    b", 2, '"a b" is not a host name'),
        ("a.yml", "all:\n  vars: {ansible_group_priority: high}", 2, "must be a whole number"),
        ("a.yml", "- name: chat", 1, "start with a group"),
        ("a.yml", "a:\n  children:\n    b:\n      children: a", 4, 'group "b" has the child "a", which contains it'),
        ("a.yml", "a:\n  children: all", 2, 'has the child "all"'),
        ("a.yml", "---\nplugin: amazon.aws.aws_ec2", 2, "inventory plugin"),
        ("a.json", '{"_meta": {"hostvars": {}}}', 1, "dynamic inventory"),
        ("a.toml", "[web.hosts]", 1, "TOML"),
        ("a", "$ANSIBLE_VAULT;1.1;AES256\n6162", 1, "encrypted with Ansible Vault"),
        ("a", "[a:children]\na", 2, "which contains it"),
        ("a", "[web]\n[a:children]\nwebb", 3, 'group "webb" is never declared; did you mean "web"?'),
        ("a", "[web]\n[wbe:vars]\nx=1", 2, 'group "wbe" is never declared'),
        ("a", "[web:var]\nx=1", 1, 'did you mean "vars"?'),
        ("a", "[my web]\nx=1", 1, "a broken section heading"),
        ("a", "[web\nx", 1, "a broken section heading"),
        ("a", "a x='1", 1, "left open"),
        ("a", "a x = 1", 1, "expected name=value"),
        ("a", "[all:vars]\nx: 1", 2, "expected name=value"),
        ("a.ini", "all:\n  hosts:", 1, "looks like YAML"),
        ("a", "gpu[1-4]", 1, "needs a start and an end"),
        ("a", "gpu[4:1]", 1, "ends before it starts"),
        ("a", "gpu[01:100]", 1, "another width"),
        ("a", "gpu[1:c]", 1, "two numbers or two single letters"),
        ("a", "gpu[1:4:0]", 1, "stride"),
        ("a", "gpu[1:4", 1, "stray colon or bracket"),
        ("a", "gpu[0:999][0:999]", 1, "more than 100,000 hosts"),
        ("a", "gpu[0:99999999999999]", 1, "more than 100,000 hosts"),
        ("a", "gpu:ssh", 1, "stray colon"),
        ("a", "gpu:70000", 1, "no valid port"),
        ("a", "[2001:db8::1] x=1", 1, "remove the brackets"),
        ("a", "-oProxyCommand", 1, "is not a host name"),
    ],
)
def test_a_problem_has_a_line_and_a_fix(tmp_path, name, text, line, expected):
    write(tmp_path, {name: text})
    _, [finding] = load(tmp_path, name)
    assert (finding.severity, finding.origin) == ("error", Origin(tmp_path / name, line))
    assert expected in str(finding)


def test_every_problem_is_reported_and_the_rest_still_loads(tmp_path):
    files = {
        "a.yml": "web:\n  var: {}\n  hosts:\n    bad[2:1]:\n    good:",
        "b.ini": "[db]\nx[1]\nfine\n[db:children]\nabsent",
        "group_vars/web.yml": "a: [",
        "host_vars/good": "a=1",
    }
    write(tmp_path, files)
    inventory, findings = load(tmp_path, "a.yml", "b.ini", "absent.yml")
    codes = ["unknown-key", "bad-range", "bad-range", "undefined-group", "missing-file", "syntax", "wrong-type"]
    assert [finding.code for finding in findings] == codes
    assert list(inventory.hosts) == ["good", "fine"]


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"hosts": "a", "group_vars/all/vault.yml": "$ANSIBLE_VAULT;1.1;AES256\n6162"}, "vault-encrypted"),
        ({"hosts": "a", "group_vars/all.yml": "", "group_vars/all.yaml": ""}, "ignored-file"),
        ({"hosts": "a", "group_vars/all": "ansible_group_priority: 2"}, "ignored-priority"),
        ({"hosts": "a:22\na:23"}, "ignored-port"),
        ({"hosts": "[a]\na"}, "name-clash"),
        ({"hosts": "a\n[all:vars]\nx=1\nx=2"}, "duplicate-key"),
        ({"hosts": ""}, "no-hosts"),
        ({"hosts": "a x=b#c\nb x='b#c' # fine"}, "ambiguous-comment"),
        ({"hosts": "a\n[all:vars]\nx=b # c\ny='b # c'\nz=1 # fine"}, "ambiguous-comment"),
        ({"hosts": "a[1:2] infdeploy_runtme=compose infdeploy_mine=1 ansible_ssh_host=b"}, "unknown-variable"),
        ({"hosts": "a", "group_vars/all": "ANSIBLE_USER: deploy"}, "unknown-variable"),
    ],
)
def test_what_is_passed_over_draws_a_warning(tmp_path, files, code):
    write(tmp_path, files)
    assert [(finding.severity, finding.code) for finding in load(tmp_path, "hosts")[1]] == [("warning", code)]


@pytest.mark.parametrize(
    "text",
    [
        "a ansible_password=x hunter2",
        "a ansible_password='hunter2",
        "ansible_password=hunter2",
        "[all:vars]\nansible_password hunter2",
        "all: {vars: ansible_password=hunter2}",
        "all: {hosts: {a: ansible_password=hunter2}}",
        "all:\n  vars:\n    ansible_password: !hunter2",
        "all:\n  vars:\n    ansible_password: *hunter2",
    ],
)
def test_a_mistyped_password_is_not_repeated(tmp_path, text):
    write(tmp_path, {"hosts": text})
    _, findings = load(tmp_path, "hosts")
    assert findings
    assert "hunter2" not in " ".join(map(str, findings))


def test_a_script_is_refused_but_a_plain_file_may_be_executable(tmp_path):
    write(tmp_path, {"script": f"#!/bin/sh\ntouch {tmp_path}/ran", "plain": "a"})
    for name in ("script", "plain"):
        (tmp_path / name).chmod(0o755)
    inventory, findings = load(tmp_path, ".")
    assert ([finding.code for finding in findings], list(inventory.hosts)) == (["dynamic-inventory"], ["a"])
    assert not (tmp_path / "ran").exists()


def test_a_folder_that_links_to_itself_is_reported(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    assert [finding.code for finding in load(tmp_path, ".")[1]] == ["too-deep"]


def test_variables_keep_their_origins_and_spellings(tmp_path):
    write(
        tmp_path, {"hosts": "[web]\na tag=1.10\n[site:children]\nweb", "group_vars/web.yml": '\n\nmode: 010\nz: "\\0"'}
    )
    inventory, findings = load(tmp_path, "hosts")
    host = inventory.hosts["a"]
    assert (findings, host.groups, host.origin) == ([], ("site", "web"), Origin(tmp_path / "hosts", 2))
    assert host.variables.spellings == {"tag": "1.10", "mode": "010"}
    assert host.variables.origin_of("mode") == Origin(tmp_path / "group_vars/web.yml", 2)
    assert inventory.groups["site"] == ("a",)


def test_declarations_are_each_owners_winning_value(tmp_path):
    files = {
        "hosts": "[web]\na\nb services=[3]\n[site:children]\nweb\n[site:vars]\nservices=[1]\n[web:vars]\nservices=[0]",
        "group_vars/web.yml": "services: [2]",
    }
    write(tmp_path, files)
    found = load(tmp_path, "hosts")[0].declarations("services")
    assert [(each.owner, each.hosts, each.value, each.origin.file.name) for each in found] == [
        ("web", ("a", "b"), [2], "web.yml"),
        ("site", ("a", "b"), [1], "hosts"),
        ("b", ("b",), [3], "hosts"),
    ]


def test_the_schema_of_a_hosts_variables():
    findings = Findings()
    given = {"ansible_port": "22", "ansible_become": "yes", "ansible_password": 1234, "mine": [None]}
    wanted = {"ansible_port": 22, "ansible_become": True, "ansible_password": "1234", "mine": [None]}
    assert check(given, "inventory", findings, pointer="/$defs/variables") == wanted
    check({"infdeploy_gpus": {"cont": 8}}, "inventory", findings, pointer="/$defs/variables")
    assert [finding.fix for finding in findings] == ['did you mean "count"?']


def test_groups_may_nest_deeper_than_pythons_stack(tmp_path):
    write(tmp_path, {"hosts": "".join(f"[g{n}:children]\ng{n + 1}\n" for n in range(1100)) + "[g1100]\na"})
    assert len(load(tmp_path, "hosts")[0].hosts["a"].groups) == 1101


def test_work_grows_with_the_hosts_not_their_square(tmp_path):
    def function_calls(count):
        racks = {f"rack{r}": {"hosts": {f"gpu{r}-{n}": {"n": n} for n in range(10)}} for r in range(count // 10)}
        write(tmp_path, {"hosts.json": json.dumps({"all": {"children": racks}})})
        with cProfile.Profile() as profile:
            inventory, _ = load(tmp_path, "hosts.json")
            assert len(inventory.select(list(inventory.listing()["_meta"]["hostvars"]), Findings())) == count
        return pstats.Stats(profile).total_calls

    # The first load also imports.
    function_calls(10)
    assert function_calls(800) < 9 * function_calls(100)


@pytest.mark.parametrize(("name", "sample"), [("a.yml", YAML_INVENTORY), ("a.ini", INI_INVENTORY)], ids=["yaml", "ini"])
def test_a_damaged_inventory_never_raises(tmp_path, name, sample):
    chance = random.Random(1)
    pieces = [*"[]{}:,=#'\"\\-*&!\n \t", "", "all", "hosts: ", "children: ", "vars: ", "9" * 30, "\\ud800", "{[]: 1}"]
    for _ in range(effort.examples(300)):
        text = sample
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(text))
            text = text[:start] + chance.choice(pieces) + text[start + chance.choice([0, 1, 5]) :]
        write(tmp_path, {name: text})
        inventory, findings = load(tmp_path, name)
        json.dumps([inventory.listing(), *map(str, findings)], ensure_ascii=False).encode()
        assert all(finding.origin.file and finding.fix for finding in findings), text
