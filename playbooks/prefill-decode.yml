# Prefill and decode on GPUs of their own, behind SGLang's router. For -i cluster.yml.
- name: prefill
  hosts: h100[0]
  template: qwen3-coder-30b-fp8-sglang.json
  replicas: 2
  args: {disaggregation-transfer-backend: mooncake}

- name: coder
  hosts: h100[1]
  template: qwen3-coder-30b-fp8-sglang.json
  replicas: 4
  args: {disaggregation-transfer-backend: mooncake}
  api_key: {env: CODER_KEY}
  checks: [{prompt: "What is the capital of France?", expect: "Paris"}]
  gateway: {hosts: edge, type: sglang, prefill: prefill}
