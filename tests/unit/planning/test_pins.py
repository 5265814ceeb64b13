import pytest

from infdeploy.planning.pins import Pins, repositories, with_revisions
from tests.harness.paper_fleet import PaperFleet
from tests.harness.project import service

PINS = Pins(models={"acme/chat": "c0", "acme/chat@v2": "c2", "acme/words": "t0"})


def spec(offline, engine, model="acme/chat", **keys):
    return PaperFleet(offline).plan(service(template={"engine": engine, "model": model}, **keys))[0].spec


@pytest.mark.parametrize(
    ("engine", "args", "expected"),
    [
        ("vllm", {}, {"--revision": "c0"}),
        ("vllm", {"revision": "v2"}, {"--revision": "c2"}),
        ("vllm", {"tokenizer": "acme/words"}, {"--revision": "c0", "--tokenizer-revision": "t0"}),
        ("sglang", {}, {"--revision": "c0"}),
        ("sglang", {"tokenizer-path": "acme/words"}, {}),
    ],
)
def test_a_commit_goes_only_to_the_repository_that_has_it(offline, engine, args, expected):
    chat = spec(offline, engine, args=args)
    words = with_revisions(chat.command.words, chat, PINS)
    assert [(word, words[at + 1]) for at, word in enumerate(words) if "revision" in word] == list(expected.items())


def test_nothing_is_staged_where_the_engine_will_not_look(offline):
    assert repositories(spec(offline, "vllm", env={"HF_HOME": "/data"})) == []
    assert repositories(spec(offline, "vllm", args={"download-dir": "/data"})) == []


def test_paths_and_shipped_files_are_no_repositories(offline):
    offline.write("playbooks/adapters/sql/adapter_config.json", "{}")
    args = {"lora-modules": ["a=adapters/sql", "b=/srv/b", "c=acme/c"]}
    chat = spec(offline, "vllm", "/srv/model", args=args, files=["adapters"])
    assert [one.reference for one in repositories(chat)] == ["acme/c"]


@pytest.mark.parametrize(
    ("engine", "model", "args", "load_format"),
    [
        ("sglang", "mistralai/Mistral-Small-4-119B-2603", {}, "mistral"),
        ("sglang", "mistralai/Mistral-Large-3-675B-Instruct-2512", {"load-format": "auto"}, "mistral"),
        ("sglang", "mistralai/Leanstral-2603", {}, "mistral"),
        ("sglang", "mistralai/Leanstral-2603", {"load-format": "safetensors"}, "safetensors"),
        ("sglang", "mistralai/Mistral-7B-Instruct-v0.3", {}, None),
        ("vllm", "mistralai/Mistral-7B-Instruct-v0.3", {}, "mistral"),
    ],
)
def test_the_copy_of_the_weights_that_is_staged_is_the_one_that_the_engine_loads(
    offline, engine, model, args, load_format
):
    assert [one.load_format for one in repositories(spec(offline, engine, model, args=args))] == [load_format]
