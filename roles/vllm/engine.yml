command: [vllm, serve]
python_command: [python3, -m, vllm.entrypoints.cli.main, serve]
image: vllm/vllm-openai:v0.35.0
model_flag: null
served_name_flag: served-model-name
negation_prefix: no-
aliases: {tp: tensor-parallel-size, pp: pipeline-parallel-size, dp: data-parallel-size}
parallelism: [tensor-parallel-size, pipeline-parallel-size, data-parallel-size]
api_key: {env: VLLM_API_KEY}
open_routes: [/invocations]
internal_port_env: VLLM_PORT
cache_env: {VLLM_CACHE_ROOT: vllm}
busy_gauges: ["vllm:num_requests_running", "vllm:num_requests_waiting"]
