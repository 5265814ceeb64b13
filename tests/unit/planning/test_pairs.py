"""Pairs of a prefill and a decode service are checked before any host is touched."""

import pytest

import infdeploy
from tests.harness.gateways import SGLANG
from tests.harness.project import service
from tests.harness.templates import template_for


@pytest.mark.parametrize(
    ("prefill", "gateway", "message"),
    [
        ({}, {"prefill": "prefil"}, 'did you mean "prefill"'),
        ({}, {"type": "haproxy"}, "is for SGLang's router"),
        ({}, {"paths": ["/w*"]}, "would open the router's /workers"),
        ({}, {"router": {"args": {"api_key": "x"}}}, "infdeploy's to set"),
        ({"args": {"disaggregation-mode": "decode"}}, {}, "is to prefill"),
        ({"args": {"grpc-mode": True}}, {}, "serves no HTTP"),
        ({"args": {"disaggregation-bootstrap-port": 8000}}, {}, "needs the bootstrap port 8000"),
        ({"template": template_for("vllm")}, {}, "no prefill mode"),
        ({"model": "/opt/other"}, {}, "give both the same"),
        ({"args": {"page-size": 64}}, {}, "page-size is 64 for prefill, and unset for chat"),
        ({}, {"router": {"port": 8100}}, "needs port 8100"),
        ({}, {"paths": ["/ha/config"]}, "would open"),
        ({"api_key": {"env": "OTHER"}}, {}, "one key"),
        ({"gateway": {"port": 8081}}, {}, "behind another gateway"),
    ],
)
def test_pairs_that_cannot_work_are_bad_input(offline, prefill, gateway, message):
    offline.playbook(
        service("prefill", **{"template": SGLANG, "port": 8100, **prefill}),
        service(template=SGLANG, gateway={"type": "sglang", "prefill": "prefill", **gateway}),
    )
    with pytest.raises(infdeploy.BadInput, match=message):
        infdeploy.validate(infdeploy.Fleet("prod.yml"))


@pytest.mark.parametrize(
    ("second_host", "message"),
    [({"template": "vllm.yml"}, "no decode mode"), ({"mode": "prefill"}, "is to decode")],
)
def test_every_decode_host_has_to_be_able_to_decode(offline, second_host, message):
    offline.write("templates/sglang.yml", SGLANG)
    offline.write("templates/vllm.yml", {**template_for("vllm"), "model": SGLANG["model"]})
    offline.inventory({"gpu1": None, "gpu2": second_host}, template="sglang.yml", mode="decode")
    args = {"disaggregation-mode": "{{ mode }}"} if "mode" in second_host else {}
    offline.playbook(
        service("prefill", template=SGLANG, port=8100),
        service(template="{{ template }}", args=args, gateway={"type": "sglang", "prefill": "prefill"}),
    )
    with pytest.raises(infdeploy.BadInput, match=message):
        infdeploy.validate(infdeploy.Fleet("prod.yml"))


@pytest.mark.parametrize("odd_host", ["gpu1", "gpu2"])
def test_every_decode_host_has_to_match_the_prefill_side(offline, odd_host):
    gateway = {"type": "sglang", "prefill": "prefill"}
    offline.playbook(
        service("prefill", template=SGLANG, port=8100, args={"page-size": 32}),
        service(template=SGLANG, args={"page-size": "{{ page_size }}"}, gateway=gateway),
    )
    offline.inventory({"gpu1": None, "gpu2": None}, page_size=32)
    assert infdeploy.validate(infdeploy.Fleet("prod.yml")).ok
    offline.inventory({"gpu1": None, "gpu2": None, odd_host: {"page_size": 64}}, page_size=32)
    with pytest.raises(infdeploy.BadInput, match="page-size is 32 for prefill, and 64 for chat"):
        infdeploy.validate(infdeploy.Fleet("prod.yml"))
