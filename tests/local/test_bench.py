import pytest

import infdeploy
from infdeploy.benchmarking.figures import interval
from tests.harness.project import free_port, self_signed
from tests.harness.standins.metronome import metronome
from tests.harness.templates import card

QUICK = {"output_tokens": 8, "runs": 3, "max_concurrency": 1}


def codes(report):
    return {finding.code for finding in report.findings}


def test_a_server_of_known_speed_is_measured_within_five_percent(offline):
    # Four tokens an event, so that counting events would be wrong. The cold start must not count.
    with metronome(tok_s=40, wait=0.2, slots=2, per_event=4, cold=0.5) as server:
        report = infdeploy.bench(f"{server.url}/v1", card="card.yaml", output_tokens=44, runs=3, max_concurrency=4)
    single, one_request = report.single_stream, 0.2 + 40 / 40
    assert single.tok_s == pytest.approx(40, rel=0.05)
    assert report.peak.tok_s == pytest.approx(2 * 44 / one_request, rel=0.05)
    assert 200 <= single.ttft_ms < 600 and 1000 * one_request <= single.p99_latency_ms < 1650
    assert (single.output_tokens, single.runs, report.peak.runs) == (44, 3, 3)
    assert single.input_tokens == pytest.approx(128, abs=3)
    assert [level.concurrency for level in report.sweep] == [1, 2, 4]
    assert len({prompt.split()[0] for prompt in server.prompts}) == len(server.prompts)
    assert "acme/tick" in infdeploy.command("card.yaml").argv


def test_the_interval_is_students():
    assert interval([9, 10, 11]) == (7.52, 12.48) and interval([10]) is None


def test_the_command_holds_a_server_to_a_card(offline):
    def bench(tok_s, *more):
        claims = {"single_stream": {"tok_s": tok_s, "ttft_ms": 900, "output_tokens": 12}}
        offline.write("claims.yaml", card(benchmark=claims | {"parallel": {"peak_tok_s": 20, "concurrency": 2}}))
        return offline.execute(
            ["infdeploy", "bench", "--endpoint", server.url, "--against", "claims.yaml", "--runs=1", *more]
        )

    with metronome(tok_s=50) as server:
        held, short, tolerated = bench(30), bench(200, "--json"), bench(200, "--tolerance", "90%")
        offline.write("fabfile.py", "from infdeploy.tasks import bench")
        task = offline.execute(["fab", "bench", "--endpoint", server.url, "--against", "claims.yaml", "--runs", "1"])
    assert (held.status, short.status, tolerated.status, task.status) == (0, 1, 0, 1)
    assert "12 out" in held.stdout and "*2" in held.stdout and "single stream" in held.stderr
    assert [(one["figure"], one["limit"]) for one in short.json["claims"] if not one["holds"]] == [("tok_s", 180)]


def test_what_makes_the_figures_doubtful_is_said():
    with metronome(tok_s=30, counts=False, most=2) as server:
        report = infdeploy.bench(server.url, **{**QUICK, "max_concurrency": 8})
    assert report.ok and codes(report) >= {"tokens-uncounted", "sweep-refused"}
    assert [level.concurrency for level in report.sweep] == [1, 2]


def test_a_key_is_sent_and_never_shown(monkeypatch):
    with metronome(tok_s=1000, key="the-right-one") as server:
        for key, is_right in (("the-right-one", True), ("a-wrong-one", False)):
            monkeypatch.setenv("KEY", key)
            report = infdeploy.bench(infdeploy.Endpoint(server.url, api_key_env="KEY"), **QUICK)
            assert report.ok is is_right and key not in str(report.to_json())


def test_an_https_endpoint_gets_no_request_unless_its_certificate_is_trusted(tmp_path, monkeypatch):
    cert, key = self_signed(tmp_path, "127.0.0.1")
    with metronome(tok_s=1000, tls=(cert, key)) as server:
        refused = infdeploy.bench(server.url, **QUICK)
        assert not refused.ok and "certificate" in refused.findings[0].message and not server.prompts
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        assert infdeploy.bench(server.url, **QUICK).single_stream.output_tokens == 8


def test_a_failure_writes_no_card_and_bad_input_sends_no_request(offline):
    assert codes(infdeploy.bench(f"127.0.0.1:{free_port()}", card="new.yaml")) == {"request-failed"}
    assert not (offline.folder / "new.yaml").exists()
    mine = offline.write("mine.yaml", card())
    with metronome(tok_s=1000) as server:
        for options in ({"card": mine}, {"against": "qwen3-8b-vllm.json"}, {"tolerance": 1}):
            with pytest.raises(infdeploy.BadInput):
                infdeploy.bench(server.url, **options)
        assert not server.prompts
