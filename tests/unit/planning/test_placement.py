from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from infdeploy.formats.template import Requirements
from infdeploy.planning.facts.host import Gpu, Machine
from tests.harness import effort
from tests.harness.paper_fleet import PaperFleet, actions, h100s
from tests.harness.project import custom, service


@pytest.fixture
def fleet(offline):
    return PaperFleet(offline)


@pytest.fixture
def pair(offline):
    return PaperFleet(offline, hosts=2)


@pytest.mark.parametrize(
    ("engine", "block", "gpus"),
    [
        ("vllm", {}, 1),
        ("vllm", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "data_parallel_size": 2}, 8),
        ("sglang", {"tp": 2, "pipeline_parallel_size": 2}, 4),
        ("sglang", {"tp": 8, "dp": 4, "ep": 4, "enable_dp_attention": True}, 8),
    ],
)
def test_gpus_follow_the_engines_parallelism(fleet, engine, block, gpus):
    fleet.up(service(template={"engine": engine, "model": "/m", engine: block}))
    assert fleet.layout() == {"gpu1/chat-0": list(range(gpus))}


def test_named_gpus_come_first_then_counts_then_max(fleet):
    fleet.up(
        service("fill", gpus=1, replicas="max", port=7000),
        service("count", gpus=2, replicas=2, port=8000),
        service("named", gpus=[0], port=9000),
    )
    assert fleet.layout() == {
        "gpu1/named-0": [0],
        "gpu1/count-0": [2, 3],
        "gpu1/count-1": [4, 5],
        **{f"gpu1/fill-{slot}": [gpu] for slot, gpu in enumerate([1, 6, 7])},
    }


def test_scaling_touches_no_other_replica(pair):
    pair.up(service(gpus=2, replicas=3))
    assert actions(pair.up(service(gpus=2, replicas=5))) == {"gpu2/chat-1": "create", "gpu1/chat-2": "create"}
    assert set(actions(pair.up(service(gpus=2, replicas=2))).values()) == {"remove"}
    assert pair.layout() == {"gpu1/chat-0": [0, 1], "gpu2/chat-0": [0, 1]}


def test_a_limit_narrows_the_actions_and_not_the_placement(pair):
    steps = pair.plan(service(gpus=1, replicas=4), limit="gpu2")
    assert actions(steps) == {"gpu2/chat-0": "create", "gpu2/chat-1": "create"}


def test_an_unseen_host_keeps_its_share(pair):
    del pair.facts["gpu2"]
    assert len(pair.plan(service(gpus=1, replicas=4))) == 2


def test_an_unseen_host_is_no_reason_to_remove_a_replica(pair):
    pair.up(service(gpus=1, replicas=3))
    pair.project.inventory(dict.fromkeys(["gpu0", "gpu1", "gpu2"]))
    assert actions(pair.plan(service(gpus=1, replicas=3))) == {}


def test_a_host_that_stops_suiting_a_max_service_is_an_error(pair):
    chat = service(template={**custom(), "gpu_types": ["h100"]}, replicas="max")
    pair.up(chat)
    pair.facts["gpu2"]["gpus"] = h100s(name=dict.fromkeys(range(8), "NVIDIA H200"))
    pair.plan(chat)
    assert "gpu2: 0 of 8 GPUs are free, GPU 0 (NVIDIA H200) is none of" in pair.errors[0].message


def test_a_stopped_replica_leaves_a_gpu_that_someone_has_taken(fleet):
    fleet.up(service(gpus=1))
    fleet.facts["gpu1"]["gpus"] = h100s(users={0: ["python (process 7)"]}, free_mib={1: 6000})
    assert actions(fleet.up(service(gpus=1))) == {}
    replicas = fleet.replicas["gpu1"]
    replicas["infdeploy-chat-0"] = replace(replicas["infdeploy-chat-0"], running=False)
    fleet.up(service(gpus=1))
    assert fleet.layout() == {"gpu1/chat-0": [2]}


def test_shares_cannot_swap_in_one_run(fleet):
    fleet.facts["gpu1"]["gpus"] = h100s(1)
    fleet.up(service("a", gpu_share=0.45), service("b", gpu_share=0.45, port=9000))
    fleet.plan(service("a", gpu_share=0.6), service("b", gpu_share=0.3, port=9000))
    assert "shrink those" in fleet.errors[0].message


def test_growing_replicas_take_the_gpus_of_the_last_ones(fleet):
    fleet.up(service(gpus=2, replicas="max"))
    steps = fleet.up(service(gpus=4, replicas="max"))
    assert [(step.action, step.displaces) for step in steps[:2]] == [
        ("update", ("infdeploy-chat-3",)),
        ("update", ("infdeploy-chat-2",)),
    ]
    steps = fleet.up(service(gpus=2, replicas="max"))
    assert [bool(step.follows) for step in steps] == [False, False, True, True]


def test_foreign_processes_mig_and_other_types_are_avoided(fleet):
    fleet.facts["gpu1"]["gpus"] = h100s(4, users={0: ["train.py (process 7)"]}, mig={1: True}, name={2: "NVIDIA GH200"})
    template = {**custom(), "gpu_types": ["H100", "h200"]}
    fleet.up(service(template=template))
    assert fleet.layout() == {"gpu1/chat-0": [3]}
    fleet.plan(service(template=template, replicas=2))
    assert "0 of 4 GPUs are free, GPU 1 is split by MIG, in use by train.py (process 7)" in fleet.errors[0].message


def test_nvlink_neighbours_stay_together(fleet):
    fleet.facts["gpu1"]["gpus"] = h100s(4, nvlinks={0: [2], 2: [0], 1: [3], 3: [1]})
    fleet.up(service(gpus=2, replicas=2))
    assert list(fleet.layout().values()) == [[0, 2], [1, 3]]


def test_services_share_a_card_up_to_the_whole(fleet):
    def small(name, port, share, **keys):
        return service(name, port=port, gpu_share=share, template={"engine": "vllm", "model": "/m"}, **keys)

    steps = fleet.up(small("embed", 8000, 0.3, replicas=2), small("rerank", 8100, 0.6), small("third", 8200, 0.8))
    assert fleet.layout() == {"gpu1/embed-0": [0], "gpu1/embed-1": [1], "gpu1/rerank-0": [0], "gpu1/third-0": [2]}
    assert "--gpu-memory-utilization 0.3" in " ".join(steps[0].release.argv)
    assert not any(step.follows or step.displaces for step in steps)

    fleet.replicas["gpu1"].clear()
    fleet.plan(small("one", 8000, 0.6, gpus=[0]), small("two", 8100, 0.5, gpus=[0]))
    assert [error.code for error in fleet.errors] == ["no-room"]


def test_namespaces_claim_gpus_and_ports_host_wide_and_prune_only_their_own(fleet):
    fleet.project.inventory({"gpu1": None}, infdeploy_namespace="staging")
    fleet.up(service(gpus=4))
    fleet.project.inventory({"gpu1": None})
    fleet.plan(service(gpus=4, port=8000))
    assert "needs port 8000 of infdeploy-staging_chat-0" in fleet.errors[0].message
    fleet.up(service(gpus=4, port=9000), prune=True)
    assert fleet.layout() == {"gpu1/staging_chat-0": [0, 1, 2, 3], "gpu1/chat-0": [4, 5, 6, 7]}


def test_prune_removes_only_what_the_same_source_deployed(fleet):
    fleet.up(service(), service("old", port=8100), service("theirs", port=8200))
    replicas = fleet.replicas["gpu1"]
    replicas["infdeploy-theirs-0"] = replace(replicas["infdeploy-theirs-0"], source="playbooks/other.yml")
    assert (actions(fleet.plan(service())), fleet.warnings) == ({}, ["orphan"])
    assert actions(fleet.plan(service(), prune=True)) == {"gpu1/old-0": "remove"}


def test_maintenance_keeps_the_spot_and_absent_gives_it_to_another_host(pair):
    chat = service(gpus=1, replicas=2)
    pair.up(chat)
    pair.project.inventory({"gpu1": {"infdeploy_state": "maintenance"}, "gpu2": None})
    assert [(step.host, step.action) for step in pair.up(chat) if step.action != "none"] == [("gpu1", "pause")]
    assert actions(pair.up(chat)) == {}
    pair.project.inventory({"gpu1": None, "gpu2": None})
    assert actions(pair.up(chat)) == {"gpu1/chat-0": "update"}
    pair.project.inventory({"gpu1": {"infdeploy_state": "absent"}, "gpu2": None})
    assert actions(pair.up(chat)) == {"gpu1/chat-0": "remove", "gpu2/chat-1": "create"}


def test_a_broken_driver_moves_nothing_and_blocks_a_restart(pair):
    pair.up(service(gpus=1, replicas=2))
    pair.facts["gpu1"] = {"gpus": (), "gpu_problem": "Driver/library version mismatch"}
    assert actions(pair.up(service(gpus=1, replicas=2))) == {}
    pair.plan(service(gpus=1, replicas=2, env={"NEW": "1"}))
    assert [error.code for error in pair.errors] == ["host-unfit"]


@pytest.mark.parametrize(
    ("met", "unmet", "reason"),
    [
        ({"gpus": 4}, {"gpus": 8}, "it has 4 GPU(s)"),
        ({"gpu_size_gb": 80}, {"gpu_size_gb": 141}, "template is for 141 GB"),
        # 328 GB are free in all, but the fullest card decides.
        (
            {"free_gpu_memory_gb": 280},
            {"free_gpu_memory_gb": 300},
            "GPU 3 has 73.4 GB free, and each has to bring 75.0",
        ),
        ({"compute_capability": 9.0}, {"compute_capability": 10.0}, "compute capability 9.0"),
        ({"driver_version": "580.9"}, {"driver_version": "580.100"}, "driver is 580.65.06"),
        ({"cuda_version": ">=13.0.0"}, {"cuda_version": "13.1"}, "CUDA is 13.0"),
        ({"nvlink": False}, {"nvlink": True}, "joined by NVLink"),
        ({"cpus": 16}, {"cpus": 32}, "16 CPU cores"),
        ({"ram_gb": 64}, {"ram_gb": 128}, "62 GiB of RAM"),
        ({"disk_gb": 100}, {"disk_gb": 101}, "100 GB of free disk"),
    ],
)
def test_each_requirement_of_a_template_is_honoured(fleet, met, unmet, reason):
    machine = Machine("amd64", cores=16, ram_mib=63500, free_disk_bytes=100 * 10**9)
    gpus = h100s(4, free_mib={3: 70000})
    fleet.facts["gpu1"] = {"gpus": gpus, "machine": machine, "driver_version": "580.65.06", "cuda_version": "13.0"}

    def plan(requirements):
        def adjust(host):
            chat = host.services["chat"]
            template = replace(chat.template, requirements=Requirements(**requirements))
            return replace(host, services={"chat": replace(chat, template=template)})

        fleet.plan(service(gpus=4), adjust=adjust)
        return [error.message for error in fleet.errors]

    assert plan(met) == []
    assert reason in plan(unmet)[0]


@pytest.mark.parametrize(
    ("name", "slug", "matches"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx6000-pro", True),
        ("NVIDIA RTX 6000 Ada Generation", "rtx6000-pro", False),
        ("NVIDIA A100-SXM4-80GB", "a100", True),
        ("NVIDIA A100-SXM4-80GB", "a10", False),
        ("NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("NVIDIA L40S", "l40s", True),
        ("NVIDIA L40S", "l4", False),
        ("NVIDIA GB200", "b200", False),
        ("Tesla V100-SXM2-32GB", "V100", True),
    ],
)
def test_gpu_types_match_nvidias_names(name, slug, matches):
    assert Gpu(0, name).is_a(slug) == matches


wishes = st.fixed_dictionaries(
    {"gpus": st.sampled_from([1, 2, 4]), "replicas": st.sampled_from([0, 1, 2, 3, "max"])},
    optional={"gpu_share": st.sampled_from([0.3, 0.5])},
)


@settings(
    max_examples=effort.examples(25),
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.lists(wishes, min_size=1, max_size=3), min_size=1, max_size=3))
def test_no_gpu_or_port_is_ever_overbooked_and_a_second_plan_is_empty(offline, editions):
    fleet = PaperFleet(offline, hosts=2)
    for edition in editions:
        services = [service(f"s{number}", port=8000 + 100 * number, **keys) for number, keys in enumerate(edition)]
        fleet.plan(*services, prune=True)
        if fleet.errors:
            assert {error.code for error in fleet.errors} == {"no-room"}
            continue
        fleet.up(*services, prune=True)
        for replicas in fleet.replicas.values():
            releases, load = [replica.release for replica in replicas.values()], Counter()
            for release in releases:
                load.update(dict.fromkeys(release.gpus, release.gpu_share or 1))
            assert all(share <= 1.000001 for share in load.values())
            assert len({release.port for release in releases}) == len(releases)
        assert actions(fleet.plan(*services, prune=True)) == {}
