"""`up` and `health` say why a real process failed."""

from tests.harness.lab.commands import wait_until
from tests.harness.project import custom, local_service

WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."


def test_up_gives_the_cause_and_the_fix(local):
    local.playbook(local_service(env={"STANDIN_FAULT": "crash"}))
    [finding] = [one for one in local.report("up", status=1).json["findings"] if one["severity"] == "error"]
    assert finding["message"].endswith("it ran out of GPU memory")
    assert "`args`" in finding["fix"]
    assert any("CUDA out of memory" in line for line in finding["log"])


def failure_of(local, script, **keys):
    local.write("engine.sh", script)
    local.playbook(local_service(template=custom(f"sh {local.folder}/engine.sh"), **keys))
    [finding] = [one for one in local.report("up", status=1).json["findings"] if one["severity"] == "error"]
    return finding


def test_up_gives_the_last_exception_where_it_knows_no_cause(local):
    warning = r"\033[33mWARNING\033[0m ImportError: /x.so: undefined symbol: f"
    finding = failure_of(local, f"printf '{warning}\\nKeyError: gate\\n{WRAPPER}\\n'; sleep 1; exit 1")
    assert finding["message"].endswith("its last error was KeyError: gate")
    assert finding["log"][0] == "KeyError: gate"


def test_a_server_that_stalls_on_a_full_disk_is_not_waited_for(local):
    finding = failure_of(local, "echo 'OSError: [Errno 28] No space left on device'; sleep 200")
    assert finding["message"].endswith("the server has stalled while starting: a disk is full")


def test_health_says_why_a_replica_is_loading_again(local):
    faults = local.write("faults", "")
    chat = local_service(env={"STANDIN_FAULT_FILE": str(faults)})
    local.playbook(chat)
    local.run("up")
    faults.write_text("never-ready")
    curl = ["curl", "-s", "--noproxy", "*"]
    local.execute([*curl, "-d", "{}", f"http://127.0.0.1:{chat['port']}/debug/exit"])
    wait_until(lambda: local.execute([*curl, f"http://127.0.0.1:{chat['port']}/health"]).stdout, "its restart")
    [trouble] = local.report("health", "--timeout", "1", status=1).json["replicas"][0]["troubles"]
    assert trouble["condition"] == "loading"
    assert trouble["detail"].startswith("it is loading again after a crash: a process of the engine died")
