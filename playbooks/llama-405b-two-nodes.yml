# vLLM shards each layer within a host, and gives each host half of the layers, which asks less of the network.
- name: llama
  hosts: h100
  nodes: 2
  template:
    engine: vllm
    model: meta-llama/Llama-3.1-405B-Instruct-FP8
    gpu_types: [h100]
    vllm:
      tensor_parallel_size: 8
      pipeline_parallel_size: 2
      max_model_len: 32768
  secrets: {HF_TOKEN: {env: HF_TOKEN}}
  readiness: {timeout: 1h}
  checks:
    - {prompt: "What is the capital of France?", expect: "Paris"}
