command: [sglang, serve]
python_command: [python3, -m, sglang.launch_server]
image: lmsysorg/sglang:v1.0.1
model_flag: model-path
served_name_flag: served-model-name
# The gauges that a drain waits on exist only with this.
args: {enable-metrics: true}
aliases:
  tp: tp-size
  dp: dp-size
  pp: pp-size
  ep: ep-size
  tensor-parallel-size: tp-size
  data-parallel-size: dp-size
  pipeline-parallel-size: pp-size
  expert-parallel-size: ep-size
  model: model-path
parallelism: [tp-size, pp-size, dp-size]
# With DP attention, the data-parallel ranks share the tensor-parallel GPUs.
shared_parallelism: {dp-size: enable-dp-attention}
# SGLang has no variable for its key.
api_key: {config_flag: config, config_key: api-key}
cache_env: {SGLANG_CACHE_DIR: sglang}
busy_gauges: ["sglang:num_running_reqs", "sglang:num_queue_reqs"]
