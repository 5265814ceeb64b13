import pytest

import infdeploy
from infdeploy.formats.template import Requirements
from tests.harness.project import service
from tests.harness.templates import load


def job(vllm=None, **cluster):
    whole = {"engine": "vllm_openai", "model": {"module": "serve_module"}, "vllm": vllm}
    return {**whole, "cluster": {"num_workers": 1, "device": "gpu", **cluster}}


def load_job(folder, fields, module="app = build(LLMConfig())"):
    (folder / "scripts").mkdir(exist_ok=True)
    (folder / "scripts/serve_module.py").write_text(module)
    return load(folder, fields, name="inference.yaml")


def test_defaults(tmp_path):
    loaded = load_job(tmp_path, job())
    assert loaded.findings == []
    assert loaded.template.requirements == Requirements(gpus=1, free_gpu_memory_gb=8, cpus=8)
    assert list(loaded.service.bundle.entries) == ["scripts/serve_module.py", "infdeploy_launcher.py"]


def test_the_cluster_becomes_requirements_and_one_replica(tmp_path):
    extras = {"min_compute_capability": 9, "min_driver_version": 580, "require_nvlink": True}
    sizes = {"min_disk_gb_per_worker": 500, "min_host_ram_gb_per_worker": 64, "min_vram_gb_per_worker": 70}
    fields = job({"pipeline_parallel_size": 2}, num_workers=6, gpus_per_worker=2, **extras, **sizes)
    loaded = load_job(tmp_path, fields, "app = f(engine_kwargs=dict(pipeline_parallel_size=2))")
    assert loaded.template.requirements == Requirements(2, None, 70, 9, "580", None, True, 8, 64, 500)
    assert (loaded.service.replicas, loaded.template.nodes, loaded.service.gpu_count) == (1, 6, 2)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        (job(device="cpu"), "unknown-value"),
        (job({"tensor_parallel_size": 2}), "too-few-gpus"),
        (job({"pipeline_parallel_size": 2}, num_workers=3), "uneven-workers"),
        (job({"tensor_parallel_size": 1.5}), "wrong-type"),
        ({**job(), "requirements": ["Ray[serve]>=2"]}, "bad-requirement"),
        ({**job(), "model": {"module": "serve_module.py"}}, "bad-format"),
        ({**job(), "model": {"module": "other"}}, "no-module"),
        ({key: value for key, value in job().items() if key != "engine"}, "predict-contract"),
    ],
)
def test_its_rules(tmp_path, fields, code):
    assert code in load_job(tmp_path, fields).codes


def test_only_ray_and_vllm_themselves_are_barred_from_requirements(tmp_path):
    packages = ["xarray", "vllm-extras==1"]
    assert load_job(tmp_path, {**job(), "requirements": packages}).template.packages == tuple(packages)


@pytest.mark.parametrize(
    ("module", "codes"),
    [
        ("app = f(engine_kwargs=dict(tensor_parallel_size=2, **helper()))", []),
        ("TP = 2\nkw = {'tensor_parallel_size': TP}\napp = f({'engine_kwargs': kw})", []),
        ("base = dict(tensor_parallel_size=4)\napp = f(engine_kwargs={**base, 'tensor_parallel_size': 2})", []),
        ("app = [f(engine_kwargs={}), f(engine_kwargs=dict(tensor_parallel_size=2))]", []),
        ("app = f(engine_kwargs=dict(tensor_parallel_size=4))", ["out-of-sync"]),
        ("app = f(engine_kwargs=dict(seed=1))  # tensor_parallel_size=2", ["out-of-sync"]),
        ("app = f(engine_kwargs=dict(tensor_parallel_size=count()))", ["sync-unchecked"]),
        ("kw = {}\nkw['tensor_parallel_size'] = 2\napp = f(engine_kwargs=kw)", ["sync-unchecked"]),
        ("kw = {**kw}\napp = f(engine_kwargs=kw)", ["sync-unchecked"]),
    ],
)
def test_the_sync_rule(tmp_path, module, codes):
    loaded = load_job(tmp_path, job({"tensor_parallel_size": 2}, gpus_per_worker=2), module)
    assert [one.code for one in loaded.findings if "tensor_parallel_size" in one.message] == codes


@pytest.mark.parametrize(
    ("module", "codes"),
    [
        ("app: object = build()", []),
        ("from other import thing as app", []),
        ("try:\n    app = a()\nexcept E:\n    app = b()", []),
        ("def main():\n    app = build()", ["no-app"]),
        ("if __name__ == '__main__':\n    app = build()", ["no-app"]),
        ("app: object", ["no-app"]),
        ("app = (", ["syntax"]),
    ],
)
def test_the_module_has_to_export_app(tmp_path, module, codes):
    assert load_job(tmp_path, job(), module).codes == codes


def test_the_module_is_never_run(tmp_path):
    assert load_job(tmp_path, job(), f"open({str(tmp_path / 'ran')!r}, 'w')\napp = LLMConfig()").findings == []
    assert not (tmp_path / "ran").exists()


def test_without_its_scripts_it_is_valid_and_is_not_launched(offline):
    name = "qwen3-8b-ray-serve/inference.yaml"
    assert infdeploy.command(name).argv[-1] == "serve_module:app"
    offline.inventory({"gpu1": None, "gpu2": None})
    offline.write("templates/inference.yaml", job())
    offline.playbook(service(template="inference.yaml"))
    assert set(offline.report("validate").warnings) == {"no-module", "not-launchable"}
    for command in (["up"], ["render", "-o", "out"]):
        assert offline.report(*command, status=2).codes == ["not-launchable"]
