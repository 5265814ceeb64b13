# DeepSeek V3.1's 690 GB do not fit eight H100s, so SGLang shards it over the sixteen of two hosts.
- name: deepseek
  hosts: h100
  nodes: 2
  template:
    engine: sglang
    model: deepseek-ai/DeepSeek-V3.1
    gpu_types: [h100]
    sglang:
      tp: 16
      context_length: 65536
      reasoning_parser: deepseek-v3
      tool_call_parser: deepseekv31
  # A host that loads from a cold disk keeps the other waiting.
  args: {dist-timeout: 3600}
  readiness: {timeout: 1h}
  checks:
    - {prompt: "What is the capital of France?", expect: "Paris"}
