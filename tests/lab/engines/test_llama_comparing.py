"""With no `checks` written, a rollout tells harmless changes to the real llama-server from harmful ones."""

from tests.harness import chat_templates
from tests.harness.lab import MODEL_PATH
from tests.harness.project import custom, service

OBJECTIONS = {"answers-changed", "ability-lost", "not-compared"}


def deploy(project, *flags, task="chat", **keys):
    template = custom("llama-server", MODEL_PATH, args=["--host ${HOST} --port ${PORT} --threads 1", *flags])
    readiness = {"task": task, "warmup_requests": 1, "long_prompt": "2s", "request_timeout": "5m"}
    project.playbook(service(template=template, readiness=readiness, **keys))
    return project.report("up", status=1 if keys else 0)


def test_a_longer_context_passes_and_a_dropped_parser_and_a_wrong_template_do_not(project, hosts):
    hosts[0].write("/opt/wrong.jinja", chat_templates.WRONG)
    deploy(project, "--ctx-size 1024")

    longer = deploy(project, "--ctx-size 2048")
    assert OBJECTIONS.isdisjoint(longer.warnings)
    assert "tools" in longer.column("comparison")[0]["kept"]

    wrong = deploy(project, "--ctx-size 2048 --chat-template-file /opt/wrong.jinja", rollout={"compare": "fail"})
    assert "answers-changed" in wrong.codes and wrong.column("result") == ["rolled_back"]

    no_parser = deploy(project, "--ctx-size 2048 --no-jinja")
    assert "ability-lost" in no_parser.warnings
    assert "tools" in [loss["name"] for loss in no_parser.column("comparison")[0]["lost"]]


def test_a_changed_pooling_is_caught(project):
    deploy(project, "--embeddings --pooling mean --ctx-size 512", task="embedding")
    longer = deploy(project, "--embeddings --pooling mean --ctx-size 1024", task="embedding")
    assert OBJECTIONS.isdisjoint(longer.warnings)
    changed = deploy(project, "--embeddings --pooling last --ctx-size 1024", task="embedding")
    assert "answers-changed" in changed.warnings
