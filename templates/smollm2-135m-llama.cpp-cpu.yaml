servingcard: "1.0"
model: smollm2-135m-instruct
variant: q8-one-thread
hardware: cpu-amd-epyc
framework: llama.cpp
framework_version: "9222"
author: infdeploy
created: "2026-12-25"
method: manual
description: A small chat model on one processor core.

huggingface:
  base_model: HuggingFaceTB/SmolLM2-135M-Instruct

serving:
  model: /opt/models/smollm2.gguf
  ctx_size: 2048
  parallel: 1
  threads: 1

capacity:
  max_concurrent: 1

benchmark:
  single_stream:
    tok_s: 30.0
    ttft_ms: 320
    input_tokens: 39
    output_tokens: 64
  methodology:
    tool: streamed chat requests over loopback, timed at the client
    num_runs: 10

readiness:
  warmup_requests: 1
  warmup_prompt: Say hello.
  warmup_max_tokens: 8

notes:
  - The weights are the base model converted to a Q8_0 GGUF file. Put yours at that path, or set the service's model.
  - >-
    Medians of 10 requests after 3 warm-ups, with no prompt cache; tok/s ranged from 26.7 to 31.6. Measured with
    conda-forge's CPU build on a two-core virtual machine that was shared with other work (load average 1.1).
