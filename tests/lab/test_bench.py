"""`bench` measures a deployed replica from its own host."""

import yaml

from tests.harness.project import service


def test_a_card_has_the_real_settings_and_gpus_of_a_replica(project, hosts):
    template = {"engine": "vllm", "model": "/opt/models", "vllm": {"pipeline_parallel_size": 2}}
    keys = {"executable": "standin-engine", "engine_version": "0.35.0", "env": {"STANDIN_TOKEN_SECONDS": "0.002"}}
    args = {"enable-prefix-caching": False, "limit-mm-per-prompt": {"image": 1}}
    project.playbook(service(template=template, args=args, api_key={"env": "KEY"}, **keys))
    assert project.report("bench", status=1).codes == ["not-serving"]
    project.run("up", env={"KEY": "sesame"})
    # The key is the host's own, and what the files say by now does not count.
    project.playbook(service(template=template, args={"seed": 1}, api_key={"env": "KEY"}, **keys))
    project.run("bench", "-o", "card.yaml", "--output-tokens=8", "--max-concurrency=2")
    written = yaml.safe_load((project.folder / "card.yaml").read_text())
    assert written["serving"] == {
        "pipeline_parallel_size": 2,
        "enable_prefix_caching": False,
        "limit_mm_per_prompt": {"image": 1},
    }
    assert (written["hardware"], written["framework_version"]) == ("nvidia-h100-80gb-hbm3-2x", "0.35.0")
    assert written["hardware_details"]["driver_version"] == "590.48.01"
    project.playbook(service(template="../card.yaml", api_key={"env": "KEY"}, **keys))
    assert project.report("plan", env={"KEY": "sesame"}).column("action") == ["none"]
