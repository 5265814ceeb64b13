# A Ray cluster on the two hosts that the file's `cluster` block picks. Ray and vLLM are installed there with pip.
- name: qwen
  hosts: h100
  template: qwen3-8b-ray-serve/inference.yaml
  checks:
    - {prompt: "What is the capital of France?", expect: "Paris"}
  # Ray Serve checks no key. To serve other machines:
  # gateway: {hosts: gpu01.example.com, port: 8080}
  # api_key: {env: QWEN_KEY}
