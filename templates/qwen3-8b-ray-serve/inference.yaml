# Qwen3 8B as a Ray Serve application.
engine: vllm_openai
model:
  module: serve_module
vllm:
  tensor_parallel_size: 1
cluster:
  num_workers: 2
  device: gpu
  # 16.4 GB of weights, 2.4 GB of KV cache for one full context, and the engine's own needs.
  min_vram_gb_per_worker: 21
