import codecs
import json
import math
import random
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from infdeploy.documents import limits, yaml_syntax
from infdeploy.documents.reading import parse_document, read_document, read_text
from infdeploy.documents.tree import Unsafe, Vaulted
from infdeploy.findings import BadInput, Findings
from tests.harness import effort

JSON_SAMPLE = """// a template
{
\t"model": "a//b", /* two
\tlines */ "tag": 1.10,
\t"args": [
\t\t1e3,
\t\ttrue,
\t],
}
"""
YAML_SAMPLE = """\
base: &base {port: 010, name: "a"}
model:
  <<: *base
  name: !unsafe "{{ b }}"
  args:
    - no
    - |
      text
"""


@pytest.fixture(params=["libyaml", "python"])
def either_parser(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(yaml_syntax, "_LOADER", yaml.BaseLoader)


def parse(text, name="a.yml"):
    return parse_document(text, Path(name), Findings())


def refusal(read, *arguments):
    with pytest.raises(BadInput) as raised:
        read(*arguments)
    [finding] = raised.value.findings
    return finding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_end_reads_the_same(tmp_path, encoding, mark, newline):
    (tmp_path / "a").write_bytes(f"{mark}a: é{newline}b: 😀{newline}".encode(encoding))
    assert read_text(tmp_path / "a") == "a: é\nb: 😀\n"


@pytest.mark.parametrize(
    ("data", "code", "line"),
    [
        (b"a: 1\nb: caf\xe9\n", "encoding", 2),
        (codecs.BOM_UTF16_LE + b"a\0\n\0b", "encoding", 2),
        (b"\x89PNG\r\n\0\0", "binary-file", None),
        (b"a: 1\n\0", "binary-file", 2),
        (b"$ANSIBLE_VAULT;1.1;AES256\n6162\n", "vault-encrypted", 1),
    ],
)
def test_a_file_that_is_not_plain_text_is_refused(tmp_path, data, code, line):
    (tmp_path / "a").write_bytes(data)
    finding = refusal(read_document, tmp_path / "a", Findings())
    assert (finding.code, finding.origin.line) == (code, line)


def test_missing_files_folders_and_huge_files_are_refused(tmp_path):
    with open(tmp_path / "prod.yml", "wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    assert refusal(read_text, tmp_path / "prod.yml").code == "too-large"
    assert refusal(read_text, tmp_path / "prod.yaml").fix == 'did you mean "prod.yml"?'
    assert "folder" in refusal(read_text, tmp_path).message
    assert refusal(read_text, tmp_path / ("x" * 5000)).code == "unreadable-file"


@pytest.mark.parametrize("name", ["a.json", "a.yml", "a"])
def test_json_with_comments_keeps_lines_and_spellings(name):
    document = parse(JSON_SAMPLE, name)
    assert document == {"model": "a//b", "tag": 1.1, "args": [1000.0, True]}
    assert [origin.line for origin in document.origins.values()] == [3, 4, 5]
    assert (document.spellings, document["args"].origin_of(1).line) == ({"tag": "1.10"}, 7)


@pytest.mark.parametrize("name", ["a.json", "a.yml"])
def test_yaml_keeps_lines_and_spellings_through_a_merge(either_parser, name):
    model = parse(YAML_SAMPLE, name)["model"]
    assert model == {"port": 8, "name": "{{ b }}", "args": [False, "text\n"]}
    assert [origin.line for origin in model.origins.values()] == [1, 4, 5]
    assert (model.spellings, model["args"].spellings) == ({"port": "010"}, {0: "no"})


def test_the_first_merged_mapping_wins_and_own_keys_beat_all():
    assert parse("{a: 0, <<: [{a: 1, b: 1}, {b: 2, c: 2}]}") == {"a": 0, "b": 1, "c": 2}


def test_keys_are_text_as_spelt():
    assert list(parse("no: 1\n010: 2\n1.10: 3\n~: 4\n'<<': 5")) == ["no", "010", "1.10", "~", "<<"]


@pytest.mark.parametrize("text", ["=", "<<", "2025-13-45", "0x_", "9" * 5000, "0x" + "f" * 5000, "1e3", "y"], ids=len)
def test_what_is_no_usable_number_or_date_stays_text(text):
    assert parse(f"a: {text}") == {"a": text}


def test_nan_keeps_its_spelling():
    document = parse("a: .NaN")
    assert math.isnan(document["a"]) and document.spellings == {"a": ".NaN"}


def test_unsafe_reaches_into_collections_without_touching_what_they_alias():
    document = parse('a: &a ["{{ x }}"]\nb: !unsafe {c: *a, d: 1}\ne: !vault abc')
    assert isinstance(document["b"]["c"][0], Unsafe) and not isinstance(document["a"][0], Unsafe)
    assert (document["b"]["d"], document["e"]) == (1, Vaulted("abc"))


@pytest.mark.parametrize("text", ["a: 1\nb: 2\na: 3", '{"a": 1,\n"b": 2,\n"a": 3}', '{"a": 1,\nb: 2,\n"a": 3}'])
def test_a_duplicate_key_warns_with_both_lines(text):
    findings = Findings()
    assert parse_document(text, None, findings)["a"] == 3
    assert [finding.message for finding in findings] == ['key "a" is on line 1 and again on line 3, which wins']


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "// nothing\n"])
def test_an_empty_document_is_none(text):
    assert parse(text) is None


@pytest.mark.parametrize(
    ("name", "text", "line", "expected"),
    [
        ("a.yml", "a: 1\nb: {{ name }}", 2, "put the whole value in quotes"),
        ("a.yml", "a: 1\nb: {{ name }}/x\n", 2, "put the whole value in quotes"),
        ("a.yml", "a:\n\tb: 1", 2, "spaces, not tabs"),
        ("a.yml", "a: 1\nb: c: d", 2, 'quote a value that contains ": "'),
        ("a.yml", 'a: "open\nb: 1\n', 1, "closing quote"),
        ("a.yml", "a: [1,\n  2\n", 1, "close each bracket"),
        ("a.yml", "a: 1\nb:2\nc: 3", 2, "space after the colon"),
        ("a.yml", 'a: "C:\\models"', 1, "single quotes"),
        ("a.yml", "a:\n\u00a0\u00a0b: 1", 2, "non-breaking spaces"),
        ("a.yml", "a:\u00a01\nb: 2", 2, "non-breaking spaces"),
        ("a.json", "```json\n{}\n```", 1, "Markdown fence"),
        ("a.yml", "hosts: *", 1, "quote a value that starts with"),
        ("a.yml", "hosts: !edge", 1, 'quote a value that starts with "!"'),
        ("a.yml", "a: !!python/object/apply:os.getcwd []", 1, "tag is not supported"),
        ("a.yml", "a: !!int x", 1, "not a valid !!int"),
        ("a.yml", "a: &a [*a]", 1, "names no anchor"),
        ("a.yml", "a: {<<: 1}", 1, "only merge mappings"),
        ("a.yml", "a: 1\n---\nb: 2", 2, "second document"),
        ("a.yml", "é: 1\nb: \x1b", 2, "control character"),
        ("a.yml", 'a: "\\ud800"', 1, "escape"),
        ("a.yml", "a: 1\nb: \udc80", 2, "not valid UTF-8"),
        ("a.json", '{\n"a": 1\n"b": 2}', 2, "invalid JSON: expected a comma"),
        ("a", '{\n"a": 1\n"b": 2}', 2, "invalid JSON: expected a comma"),
        ("a.json", '{\n"a": [1,\n', 2, 'add the missing "]"'),
        ("a.json", "{'a': 1}", 1, "straight double quotes"),
        ("a.json", '{"a": NaN}', 1, "invalid JSON: expected a value"),
        ("a.json", '{"a": 010}', 1, "invalid JSON: expected a value"),
        ("a.json", '{"a": "\\ud800"}', 1, "half of a character"),
        ("a.json", '{"a": "C:\\models"}', 1, "unknown escape"),
        ("a.json", '{"a": 1} /* open', 1, "never closed"),
        ("a.json", '"a": 1,\n"b": 2}', 1, "invalid JSON"),
        ("a.json", "<html>Not found</html>", 1, "invalid JSON"),
    ],
)
def test_a_syntax_error_has_a_line_and_a_fix(either_parser, name, text, line, expected):
    finding = refusal(parse, text, name)
    assert finding.origin.line == line
    assert expected in str(finding)


def aliases(levels, width):
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * width}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("[" * 100_000, "too-deep"),
        ("a: " + "[" * 100_000, "too-deep"),
        ("- " * 100_000, "too-deep"),
        (aliases(100, 1), "too-deep"),
        (aliases(12, 9), "too-large"),
        (f"a: &a {'x' * 100_000}\nb: [{'*a, ' * 1000}]", "too-large"),
    ],
    ids=["json", "flow", "block", "alias-chain", "alias-tree", "alias-text"],
)
def test_limits_refuse_at_once(text, code):
    assert refusal(parse, text).code == code


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


@settings(max_examples=effort.examples(150), derandomize=True, database=None, deadline=None)
@given(VALUES, st.booleans())
def test_what_the_standard_writers_write_reads_back(value, compact):
    document = {"value": value}
    assert parse(json.dumps(document, ensure_ascii=compact, indent=None if compact else "\t"), "a.json") == document
    assert parse(yaml.safe_dump(document, default_flow_style=compact)) == document


@pytest.mark.parametrize(("name", "sample"), [("a.json", JSON_SAMPLE), ("a.yml", YAML_SAMPLE)], ids=["json", "yaml"])
def test_a_damaged_file_is_read_or_refused_with_a_fix(either_parser, tmp_path, name, sample):
    chance = random.Random(1)
    pieces = [bytes([byte]) for byte in b"[]{}:,=#'\"\\/-*&!?|%\n\r \t\0\xff"]
    pieces += [b"", b"!!float ", b"!!timestamp ", b"!vault ", b"\\UFFFFFFFF", b"<<: ", b"*base", b"---\n", b"!%ff "]
    for _ in range(effort.examples(1500)):
        data = sample.encode()
        for _ in range(chance.randint(1, 4)):
            start = chance.randrange(len(data))
            data = data[:start] + chance.choice(pieces) + data[start + chance.choice([0, 1, 5]) :]
        (tmp_path / name).write_bytes(data)
        try:
            read_document(tmp_path / name, Findings())
        except BadInput as error:
            assert str(error).encode() and error.findings[0].fix, data


def test_importing_the_readers_loads_no_heavy_library():
    program = "import sys, infdeploy.inventory; print({'yaml', 'jsonschema'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
