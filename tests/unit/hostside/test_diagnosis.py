import contextlib

import pytest

from infdeploy.hostside.probing import stalls
from infdeploy.hostside.probing.diagnosis import diagnose, signatures
from infdeploy.hostside.probing.log_lines import last_exception
from infdeploy.hostside.probing.logs import telling_lines
from infdeploy.hostside.shared.likely_secrets import mask_likely_secrets
from infdeploy.hostside.shared.wire import HostError
from infdeploy.hostside.system import processes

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
        ("openai_harmony.HarmonyError: error downloading or loading vocab file", "harmony-vocabulary"),
        ("ValueError: max_num_seqs (512) exceeds available Mamba cache blocks (300).", "mamba-blocks"),
        ("/tmp/a/main.c:5:10: fatal error: Python.h: No such file or directory", "python-headers"),
        ("ImportError: libcudart.so.13: cannot open shared object file: No such file or directory", "no-library"),
        ("ImportError: libcuda.so.1: cannot open shared object file: No such file or directory", "no-driver-library"),
        ("ImportError: /env/engine/_C.abi3.so: undefined symbol: _ZN3c104cuda", "undefined-symbol"),
        ("ImportError: cannot import name 'Thing' from 'transformers'", "package-versions"),
        ("RuntimeError: Triton Error [CUDA]: device kernel image is invalid", "no-kernel-image"),
        ("ValueError: The size 192 is not divisible by weight quantization block_n = 128.", "quantization-block"),
        ("  Value error, Cannot find the config file for awq [type=value_error]", "wrong-quantization"),
        ("ERROR 01-02 [core.py:9] NotImplementedError: FP8 KV cache on CPU requires AMX.", "kv-cache-dtype"),
        ("ValueError: The template (/t.jinja) appears path-like, but doesn't exist!", "no-chat-template-file"),
        ("  Value error, tokens (16) must be greater than or equal to max_num_seqs (64).", "batch-too-small"),
        ("0.00.031.781 E gguf_init: invalid magic characters: 'junk', expected 'GGUF'", "damaged-weights"),
        ("0.00.031.981 E gguf_init: failed to open GGUF file 'm.gguf'", "no-model-file"),
        ("ValueError: There is no module or parameter named 'ear' in LlamaForCausalLM", "weights-unlike-code"),
        ('error while handling argument "--flash-attn": expected a value', "bad-arguments"),
        ("x.py:1: UserWarning: CUDA initialization: The NVIDIA driver on your system is too old", "driver-too-old"),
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
        failure = next(iter(signature.failures), "exited")
        assert {diagnose([f"x {text} y"], failure).signature for text in signature.logs} == {signature}


def named(log, failure="exited"):
    found = diagnose(log, failure)
    return found and found.signature.code


def test_a_missing_library_is_not_taken_for_the_module_that_needs_it():
    library = "- ImportError: libnvrtc.so.12: cannot open shared object file: No such file or directory"
    assert named([library, "- ModuleNotFoundError: No module named 'ops'"]) == "no-library"


LOADS = "INFO 01-02 [runner.py:1] Starting to load model acme/m..."
UNKNOWN = "(Worker pid=7) ERROR 01-02 [worker.py:8] KeyError: 'layers.0.gate'"
WRAPPER = "RuntimeError: Engine core initialization failed. See root cause above."
SURVIVED = [
    ["WARNING 01-02 [limits.py:2] Low ulimit. Expect errors like `OSError: [Errno 24] Too many open files`"],
    ["WARNING 01-02 [cpu.py:3] libtcmalloc is not found in LD_PRELOAD"],
    ["WARNING 01-02 [ops.py:4] Failed to import with ImportError: libfoo.so.1: cannot open shared object file"],
    ["[2026-01-02 03:04:05] Ignore import error when loading models.x: /x.so: undefined symbol: f"],
    ["W0102 03:04:05.000 7 tune.py:5] Skipping a candidate: CUDA out of memory"],
    ["warning: failed to mlock 1024-byte buffer"],
    ["ERROR 01-02 [hub.py:6] huggingface_hub.errors.RepositoryNotFoundError: 404 Client Error", LOADS],
    ["ModuleNotFoundError: No module named 'optional_kernels'", LOADS],
    ["E failed to initialize CUDA: CUDA driver version is insufficient for CUDA runtime version", LOADS],
    ["torch.OutOfMemoryError: CUDA out of memory.", "INFO:     Application startup complete."],
]


@pytest.mark.parametrize("opening", SURVIVED)
def test_what_a_server_survived_is_neither_named_nor_shown(opening):
    for noise in ([], NOISE):
        log = [*opening, UNKNOWN, *noise, WRAPPER]
        assert (named(log), last_exception(log)) == (None, "KeyError: 'layers.0.gate'")
        assert telling_lines(log)[0] == UNKNOWN
    assert (named([*opening, "INFO waiting"], "not-ready"), last_exception([*opening, "INFO waiting"])) == (None, None)


def test_the_exception_of_one_rank_is_found_though_the_others_went_on():
    assert last_exception([UNKNOWN, LOADS, WRAPPER]) == "KeyError: 'layers.0.gate'"


def test_a_validation_error_comes_with_its_reason():
    log = ["pydantic.ValidationError: 1 validation error for Config", "(API pid=1)   Value error, odd [type=x, y=z]"]
    assert last_exception(log) == "pydantic.ValidationError: 1 validation error for Config: Value error, odd"


def test_nccl_is_blamed_only_for_a_start_that_hangs_there():
    nccl = "INFO 01-02 [pynccl.py:1] vLLM is using nccl==2.28.9"
    assert named([nccl], "not-ready") == "nccl-hang"
    assert [named([nccl]), named([nccl, LOADS], "not-ready"), named([nccl, UNKNOWN], "not-ready")] == [None] * 3


def test_a_killed_process_is_named_only_where_no_exception_says_more():
    died = "ERROR 01-02 [client.py:1] Engine core proc EngineCore died unexpectedly"
    assert (named([died]), named([UNKNOWN, died])) == ("engine-killed", None)


def test_a_cuda_that_did_not_start_explains_only_a_fall_back_to_the_cpu():
    log = ["ggml_cuda_init: failed to initialize CUDA: unknown error", "main: server is listening on 127.0.0.1"]
    assert (named(log, "cpu-fallback"), named(log[:1])) == ("no-cuda", None)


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


@pytest.mark.parametrize(
    ("line", "seconds_of_work", "is_stalled"),
    [("OSError: No space left on device", 0, True), ("OSError: No space left on device", 9, False), (LOADS, 0, False)],
)
def test_only_an_idle_server_with_a_fatal_error_has_stalled(monkeypatch, line, seconds_of_work, is_stalled):
    work = iter([processes.Work(0, False), processes.Work(seconds_of_work, False)])
    monkeypatch.setattr(stalls.StallWatch, "_work_done", lambda _: next(work))
    watch = stalls.StallWatch(None)
    watch.look_at([line])
    monkeypatch.setattr(stalls, "PATIENCE_SECONDS", 0)
    with pytest.raises(HostError) if is_stalled else contextlib.nullcontext():
        watch.look_at([line])
