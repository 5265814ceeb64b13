# The template gives the whole command, so there is none here.
api_key: {env: API_KEY}
address_env: {host: HOST, port: PORT}
# As torchrun names them.
ranks:
  env: {NNODES: "${NODES}", NODE_RANK: "${RANK}", MASTER_ADDR: "${HEAD}", MASTER_PORT: "${HEAD_PORT}"}
