import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import infdeploy
from infdeploy.documents.toml_syntax import toml_text
from infdeploy.documents.vault import Vault
from infdeploy.formats.placeholders import FILES_MARK
from tests.harness import effort
from tests.harness.project import service
from tests.harness.templates import load

MODEL = '[model]\npath = "/srv/m.ninfer"\n'
CLUSTER = """
[distributed]
control_host = "10.0.0.1"
parallel = {tp = 2}
[[distributed.nodes]]
id = 0
worker = "/w"
artifact = "/a"
[[distributed.nodes]]
id = 1
ssh = "me@peer"
worker = "/w1"
artifact = "/a"
[[distributed.ranks]]
rank = 0
node = 0
[[distributed.ranks]]
rank = 1
node = 1
"""


def ninfer(folder, text="", **keys):
    return load(folder, MODEL + text, name="server.conf", **keys)


@pytest.mark.parametrize(
    "text",
    [
        '[engine]\ncontext_capacity = "1.5 GiB"\nmemory_headroom = 0\npending_timeout = "0.25s"',
        '[engine]\ncontext_capacity = "auto"\nprefill_chunk = "default"\n[media]\npreprocess_threads = "auto"',
        '[generation]\nthinking = "model"\nthinking_budget = "none"\nsampling = {temperature = 1, top_k = 0}',
        '[generation.sampling]\nseed = "18446744073709551615"',
        '[cli.constraint]\nkind = "regex"\nregex = ""',
        '[cli]\nmessages = "never-opened.json"',
        '[speculative]\nbackend = "dflash"\ndraft_tokens = 15\nproposal_head = "optimized"',
    ],
)
def test_units_and_special_words(tmp_path, text):
    assert ninfer(tmp_path, text).findings == []


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('[engine]\ncontext_capacity = "8GB"', "bad-quantity"),
        ('[engine]\ncontext_capacity = "0B"', "bad-quantity"),
        ('[engine]\nmemory_headroom = "0.5B"', "bad-quantity"),
        ('[engine]\nmemory_headroom = "auto"', "bad-quantity"),
        ("[engine]\nmemory_headroom = -1", "bad-quantity"),
        ('[engine]\npending_timeout = "1m"', "bad-quantity"),
        ("[engine]\nprefill_chunk = 100", "out-of-range"),
        ("[engine]\nmax_concurrency = 9", "out-of-range"),
        ("[engine]\nmax_context = 4294967296", "out-of-range"),
        ('[engine]\nmax_context = "4096"', "wrong-type"),
        ('[engine]\ncuda_graph = "true"', "wrong-type"),
        ("[engine]\nmax_contxt = 1", "unknown-key"),
        ("[generation.sampling]\ntop_k = 21", "out-of-range"),
        ('[generation.sampling]\nseed = "18446744073709551616"', "out-of-range"),
        ("[speculative]\ndraft_tokens = 2", "conflict"),
        ('[speculative]\nproposal_head = "optimized"', "conflict"),
        ('[speculative]\nbackend = "mtp"\ndraft_tokens = 6', "out-of-range"),
        ('[cli]\nprompt = "a"\nmessages = "b"', "conflict"),
        ('[generation]\nthinking = false\n[cli]\nreasoning_effort = "high"', "conflict"),
        ('[cli.constraint]\nkind = "grammar"', "conflict"),
        ('[cli.constraint]\nkind = "json_object"\nregex = "a"', "conflict"),
        ("[engine]\ndevice = 0\ndevice = 1", "syntax"),
    ],
)
def test_a_bad_field_is_refused_at_its_line(tmp_path, text, code):
    (error,) = ninfer(tmp_path, text).errors
    assert (error.code, error.origin.line) == (code, (MODEL + text).count("\n") + 1)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("tp = 2", "tp = 4", "number of ranks"),
        ("tp = 2", "tp = 2, adp = 3", "does not divide"),
        ("tp = 2", "dp = 2", "need 1"),
        ("id = 1", "id = 0", "listed twice"),
        ('ssh = "me@peer"', "", "has no ssh"),
        ('"me@peer"', '"-oProxy"', "expected form"),
        ("id = 0", 'id = 0\nssh = "me@here"', "is the coordinator"),
        ("parallel =", "coordinator_node = 7\nparallel =", "is not listed"),
        ('"/w1"', '"w1"', "expected form"),
        ("rank = 1", "rank = 2", "out of sequence"),
        ("node = 1", "node = 0", "shares device"),
        ("node = 1", "node = 5", "has no rank"),
        ('control_host = "10.0.0.1"', "", "control_host"),
    ],
)
def test_the_rules_of_a_cluster(tmp_path, old, new, problem):
    errors = ninfer(tmp_path, CLUSTER.replace(old, new)).errors
    assert any(problem in error.message for error in errors), errors


def test_a_cluster_needs_its_hosts(offline):
    path = offline.write("templates/pair.toml", MODEL + CLUSTER)
    assert infdeploy.command(path).argv == ("ninfer-serve", "--config", "templates/pair.toml")
    offline.playbook(service(template="pair.toml"))
    assert offline.report("plan", status=2).codes == ["no-room"]
    offline.playbook(service(template="pair.toml", nodes=3))
    assert offline.report("plan", status=2).codes == ["bad-nodes"]


def test_config_is_laid_over_the_file_and_flags_over_both(tmp_path):
    loaded = ninfer(
        tmp_path,
        '[engine]\nmax_context = 1000\nmax_concurrency = 2\nkv_dtype = "fp8"\n[server]\nport = 9100',
        config={"engine": {"max_context": "2000", "kv_dtype": None}, "generation.sampling.top_k": 5},
        args={"max-context": 3000, "no-cuda-graph": True, "thinking": "model"},
    )
    assert loaded.template.config["engine"] == {"max_context": 2000, "max_concurrency": 2}
    assert loaded.template.config["generation"] == {"sampling": {"top_k": 5}}
    assert loaded.flags == ["--max-context", "3000", "--no-cuda-graph", "--thinking=model"]
    assert (loaded.template.capacity.context_limit, loaded.service.port) == (3000, 9100)


def test_flags_meet_the_same_rules(tmp_path):
    drafting = '[speculative]\nbackend = "mtp"\ndraft_tokens = 3'
    assert ninfer(tmp_path, drafting, args={"spec": "none"}).flags == ["--spec", "none"]
    assert ninfer(tmp_path, drafting, args={"spec": "none", "draft-tokens": 2}).codes == ["conflict"]
    (error,) = ninfer(tmp_path, args={"max-concurrency": 99}).errors
    assert (error.code, error.origin.file.name) == ("out-of-range", "site.yml")
    assert ninfer(tmp_path, args={"tp": 2}).codes == ["unknown-flag"]


def test_a_newer_engine_may_have_other_keys(tmp_path):
    text = "[engine]\nnovelty = 3\nmax_concurrency = 16"
    assert all("engine_version" in error.fix for error in ninfer(tmp_path, text).errors)
    loaded = ninfer(tmp_path, text, engine_version="2027.1")
    assert sorted(loaded.warnings) == ["out-of-range", "unknown-key"]
    assert loaded.template.config["engine"] == {"novelty": 3, "max_concurrency": 16}


def test_relative_inputs_ship_and_a_large_or_absent_artifact_does_not(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "chat.jinja").write_text("hello")
    loaded = load(tmp_path, '[model]\npath = "m.ninfer"\nchat_template = "../chat.jinja"', name="files/a.toml")
    assert loaded.service.bundle.entries == {"chat_template/chat.jinja": (b"hello", False)}
    assert loaded.template.config["model"] == {
        "path": f"{tmp_path}/files/m.ninfer",
        "chat_template": f"{FILES_MARK}/chat_template/chat.jinja",
    }
    assert loaded.warnings == ["relative-model"]


def test_a_device_is_the_hosts_gpu_and_the_engines_first(tmp_path):
    loaded = ninfer(tmp_path, "[engine]\ndevice = 3")
    assert (loaded.service.named_gpus, loaded.template.config["engine"]) == ((3,), {"device": 0})
    assert ninfer(tmp_path, "[engine]\ndevice = 0").service.named_gpus is None


def test_a_key_in_the_file_is_a_secret(tmp_path):
    loaded = ninfer(tmp_path, '[server]\napi_key = "hush-hush"')
    assert loaded.service.api_key.read(Vault()) == "hush-hush"
    assert loaded.warnings == ["secret-in-template"]
    assert "hush-hush" not in repr(loaded)


def test_its_environment_controls_are_checked(tmp_path):
    assert ninfer(tmp_path, env={"NINFER_CUDA_SYNC": "yield", "NINFER_VRAM_BUDGET_MIB": 9000}).findings == []
    assert ninfer(tmp_path, env={"NINFER_CUDA_SYNC": "nap", "NINFER_VRAM_BUDGET_MIB": 0}).codes == ["bad-env"] * 2


def test_config_does_not_apply_to_other_formats(tmp_path):
    assert load(tmp_path, {"engine": "vllm", "model": "a/b"}, config={"a": 1}).codes == ["conflicting-keys"]


SCALARS = st.text() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.dates()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)


@settings(max_examples=effort.examples(100), derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
def test_written_toml_reads_back_the_same(table):
    assert tomllib.loads(toml_text(table)) == table
