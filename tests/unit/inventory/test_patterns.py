import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from infdeploy.findings import BadInput, Findings, Origin
from tests.harness import effort
from tests.harness.real_ansible import load, real_order, real_selections, write

FLEET = """
    spare
    [h100]
    gpu[04:06].eu
    gpu[01:02].us
    [a100]
    old[1:3]
    [edge]
    lb1
    2001:db8::1
    192.0.2.1
    [eu]
    lb1
    gpu[04:05].eu
    old2
    [gpu:children]
    a100
    h100
    [nobody]
"""
NAMES = ["all", "ungrouped", "h100", "a100", "edge", "eu", "gpu", "nobody", "lb1", "old2", "gpu04.eu", "192.0.2.1"]
WILDCARDS = ["*", "gpu*", "*.eu", "?100", "old[13]*", "gpu0[!4].eu", "zzz*", "~(lb|old)\\d", "~.*us$", "~e"]
SUBSCRIPTS = ["h100[0]", "h100[-1]", "h100[1:3]", "h100[2:]", "h100[0:0]", "gpu[1-2]", "old*[1]", "h100[3:99]"]
TERMS = [*NAMES, *WILDCARDS, *SUBSCRIPTS]


@pytest.fixture
def fleet(tmp_path):
    write(tmp_path, {"hosts": FLEET})
    return load(tmp_path, "hosts")[0]


def select(inventory, pattern, *origin):
    findings = Findings()
    return [host.name for host in inventory.select(pattern, findings, *origin)], list(findings)


def test_patterns_select_what_ansible_selects(fleet, tmp_path):
    patterns = [*TERMS, "2001:db8::1", "lb1,2001:db8::1", "h100 edge", "localhost", ["gpu", "!eu:!old1"], "nobody[0]"]
    terms = st.builds(str.__add__, st.sampled_from(["", "", "&", "!"]), st.sampled_from(TERMS))

    @settings(
        max_examples=effort.examples(200), derandomize=True, database=None, deadline=None, phases=[Phase.generate]
    )
    @given(st.sampled_from([":", ",", " , "]), st.lists(terms, min_size=1, max_size=4))
    def collect(separator, chosen):
        patterns.append(separator.join(chosen))

    collect()
    for pattern, real in zip(patterns, real_selections(tmp_path, ["hosts"], patterns), strict=True):
        assert set(select(fleet, pattern)[0]) == real, pattern


@pytest.mark.parametrize("pattern", ["all", "lb1:gpu:*.eu:!old2", "!h100:~.*[12]"])
def test_hosts_come_in_ansibles_order(fleet, tmp_path, pattern):
    assert select(fleet, pattern)[0] == real_order(tmp_path, ["hosts"], pattern)
    assert list(fleet.hosts) == select(fleet, "all")[0]


def test_a_file_of_terms(fleet, tmp_path):
    (tmp_path / "retry").write_bytes(b"lb1\r\na100\r\n\r\n!old2\r\n")
    names, _ = select(fleet, "@retry", Origin(tmp_path / "site.yml", 1))
    assert sorted(names) == sorted(real_order(tmp_path, ["hosts"], "all", "--limit=@retry")) == ["lb1", "old1", "old3"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("h10", '"h10" is neither a host nor a group; did you mean "h100"?'),
        ("all:!lb11", 'did you mean "lb1"?'),
        ("h100:eu,edge", "separate all the terms with commas"),
        ("h100[5]", 'past the last host; "h100" has 5, counted from 0'),
        ("~(", "not a valid regular expression"),
        ("", "the host pattern is empty"),
        ([], "the host pattern is empty"),
        ("all:!", "neither a host nor a group"),
        ("@absent", "the file does not exist"),
        ("@/dev/null", "the file names no hosts"),
    ],
)
def test_a_bad_pattern_is_an_error_and_selects_nothing(fleet, pattern, expected):
    names, [finding] = select(fleet, pattern)
    assert (names, finding.severity) == ([], "error")
    assert expected in str(finding)


@pytest.mark.parametrize("term", ["zzz*", "~zzz", "h100[7:9]"])
def test_a_wildcard_that_matches_nothing_only_warns(fleet, term):
    names, [finding] = select(fleet, f"lb1,{term}")
    assert (names, finding.severity) == (["lb1"], "warning")


def test_implicit_localhost_is_local_and_outside_all(tmp_path):
    write(tmp_path, {"hosts": "a\n[all:vars]\nansible_connection=ssh\nx=1", "host_vars/localhost": "y: 2"})
    inventory, _ = load(tmp_path, "hosts")
    [host] = inventory.select("localhost,127.0.0.1", Findings())
    assert [host.variables[key] for key in ("ansible_connection", "x", "y")] == ["local", 1, 2]
    assert list(inventory.hosts) == ["a"]


def test_a_listed_local_address_answers_to_localhost(tmp_path):
    write(tmp_path, {"hosts": "127.0.0.1:2222"})
    assert select(load(tmp_path, "hosts")[0], "localhost") == (["127.0.0.1"], [])


@pytest.mark.parametrize("name", ["h100", "absent"])
def test_a_host_listing_needs_exactly_one_host(fleet, name):
    with pytest.raises(BadInput):
        fleet.host_listing(name)


def test_no_pattern_raises(fleet, tmp_path):
    @settings(max_examples=effort.examples(300), derandomize=True, database=None, deadline=None)
    @given(st.lists(st.sampled_from([*"&!~@*?[]():,- \\{}0\0\udc80", "h100", "99999999999999999999"])).map("".join))
    def attempt(pattern):
        str(select(fleet, pattern, Origin(tmp_path / "site.yml"))).encode()

    attempt()
