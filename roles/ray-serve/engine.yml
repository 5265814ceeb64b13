# For an inference.yaml, whose "model" is the application's import path.
# `infdeploy command` prints `command`. Hosts run node.py with the Python that lies beside that program.
title: Ray Serve
command: [serve, run, --app-dir, scripts]
model_flag: null
# `serve run` listens on 127.0.0.1:8000 and has no flags for that.
host_flag: null
port_flag: null
env: {RAY_USAGE_STATS_ENABLED: "0"}
install: {pip: ["ray[serve,llm]==2.61.0"]}
ranks:
  counted_by_template: true
  launcher: node.py
  args: ["--nodes=${NODES}", "--rank=${RANK}", "--head=${RENDEZVOUS}", "--address=${ADDRESS}", "--gpus=${GPUS}"]
  env: {RAY_AUTH_MODE: token, VLLM_HOST_IP: "${ADDRESS}"}
  token_env: RAY_AUTH_TOKEN
