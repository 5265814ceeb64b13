# For an inference.yaml, whose "model" is the application's import path. `infdeploy command` prints this.
title: Ray Serve
command: [serve, run, --app-dir, scripts]
model_flag: null
# `serve run` listens on 127.0.0.1:8000 and has no flags for that.
host_flag: null
port_flag: null
env: {RAY_USAGE_STATS_ENABLED: "0"}
