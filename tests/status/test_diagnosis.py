import pytest

from infdeploy.hostside.diagnosis import diagnose, signatures
from infdeploy.hostside.likely_secrets import mask_likely_secrets
from tests.support import local_service

NOISE = [f"INFO releasing worker {number}" for number in range(400)]
ENDING = ["RuntimeError: NCCL error: unhandled system error", "RuntimeError: Engine core initialization failed"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "gpu-out-of-memory"),
        ("ValueError: 16 GiB is needed, which is larger than the available KV cache memory (9 GiB)", "context-over-kv"),
        ("huggingface_hub.errors.GatedRepoError: 401 Client Error", "gated-model"),
        (
            "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x: No space left on device",
            "shared-memory",
        ),
        ("OSError: [Errno 28] No space left on device", "disk-full"),
        ("RuntimeError: Gloo connectFullMesh failed with connection refused", "network-interface"),
        ("cudaGetDeviceCount(): Error 802: system not yet initialized", "fabric-manager"),
        ("Error 803: system has unsupported display driver / cuda driver combination", "driver-shadowed"),
        ("Error 804: forward compatibility was attempted on non supported HW", "no-forward-compatibility"),
        ("ValueError: Free memory on device cuda:0 (3/79 GiB) on startup is less than desired", "gpu-occupied"),
    ],
)
def test_the_cause_is_found_far_above_its_consequences(line, code):
    found = diagnose([*NOISE, line, *NOISE, *ENDING])
    assert (found.signature.code, found.line) == (code, line)


def test_harmless_lines_quoted_code_and_old_failures_are_no_cause():
    sound = "INFO Free memory on device (78/79 GiB) on startup. Desired is 0.9. Actual usage is 15 GiB for weight"
    assert diagnose([sound, "    except GatedRepoError as error:", *NOISE]) is None
    assert diagnose(["CUDA out of memory", *NOISE * 6, *ENDING]).signature.code == "nccl"


def test_no_signature_is_hidden_by_one_before_it():
    for signature in signatures():
        assert [diagnose([f"x {text} y"]).signature for text in signature.logs] == [signature] * len(signature.logs)


@pytest.mark.parametrize(
    "text",
    [
        "Environment=HF_TOKEN=s3cret",
        'Environment="MY_PASSWORD=s3cret"',
        "export API_KEY='s3cret s3cret'",
        '      "OPENAI_API_KEY": "s3cret"',
        "vllm serve --api-key s3cret --port 1",
        '+      - "--api-key"\n+      - "s3cret"\n',
        'command: ["--api-key", "s3cret"]',
        "HTTPS_PROXY=http://me:s3cret@proxy:3128",
        'Environment="MY_PASSWORD=a s3cret" DB_PASS=s3cret',
        "SECRET_KEY_BASE=s3cret",
        "DB_PWD=s3cret",
        "--api-key one s3cret --port 1",
        "Environment=X=sk-proj-s3crets3crets3cret",
        "-H Authorization: Bearer s3cret",
    ],
)
def test_secrets_that_nobody_declared_are_masked(text):
    assert "s3cret" not in mask_likely_secrets(text)


def test_settings_that_only_sound_secret_stay():
    text = "--max-num-batched-tokens 8192 --tokenizer acme/t MAX_TOKENS=5"
    assert mask_likely_secrets(text) == text


def test_up_gives_the_cause_and_the_fix(local):
    local.playbook(local_service(env={"STANDIN_FAULT": "crash"}))
    [finding] = [one for one in local.report("up", status=1).json["findings"] if one["severity"] == "error"]
    assert finding["message"].endswith("it ran out of GPU memory")
    assert "`args`" in finding["fix"]
    assert any("CUDA out of memory" in line for line in finding["log"])
