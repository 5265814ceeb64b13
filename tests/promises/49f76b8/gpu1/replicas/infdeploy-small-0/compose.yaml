# Written by infdeploy. The next `infdeploy up` replaces it.
name: "infdeploy-small-0"
services:
  server:
    container_name: "infdeploy-small-0"
    # 10.77.0.1:5000/standin:1 at sha256:319306f8fd58253956ea1b175c2a5e06285cb07f991d85d880439f2988b1d97e, under a tag that only this host has.
    pull_policy: never
    image: "10.77.0.1:5000/standin:1-319306f8fd58"
    entrypoint: ["standin-engine"]
    command:
      - "--model"
      - "standin"
    environment:
      "CUDA_CACHE_PATH": "/var/lib/infdeploy/homes/small.container/.cache/cuda"
      "CUDA_DEVICE_ORDER": "PCI_BUS_ID"
      "FLASHINFER_WORKSPACE_BASE": "/var/lib/infdeploy/homes/small.container"
      "HF_HOME": "/var/lib/infdeploy/models"
      "HOST": "0.0.0.0"
      "PORT": "8200"
      "PYTHONUNBUFFERED": "1"
      "STANDIN_TOKEN_SECONDS": "0.004"
      "TORCHINDUCTOR_CACHE_DIR": "/var/lib/infdeploy/homes/small.container/.cache/inductor"
      "TRITON_CACHE_DIR": "/var/lib/infdeploy/homes/small.container/.cache/triton"
      "VERSION": "3"
      "XDG_CACHE_HOME": "/var/lib/infdeploy/homes/small.container/.cache"
    env_file: ["/var/lib/infdeploy/replicas/infdeploy-small-0/secrets.env"]
    working_dir: "/var/lib/infdeploy/files/2fe34462858b4b50"
    # A network for each stack would use up Docker's address pools at about thirty replicas.
    network_mode: bridge
    # Always with an address: published ports bypass the host's firewall.
    ports: ["127.0.0.1:8200:8200"]
    volumes:
      - "/var/lib/infdeploy/models:/var/lib/infdeploy/models"
      - "/var/lib/infdeploy/homes/small.container:/var/lib/infdeploy/homes/small.container"
      - "/var/lib/infdeploy/files/2fe34462858b4b50:/var/lib/infdeploy/files/2fe34462858b4b50:ro"
    # NCCL and PyTorch need far more shared memory than Docker's 64 MB.
    ipc: host
    ulimits:
      stack: 67108864
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              device_ids: ["2"]
              capabilities: [gpu]
    healthcheck:
      test: ["CMD", "sh", "-c", "if command -v curl >/dev/null; then exec curl -fsS -o /dev/null --noproxy \"*\" \"$$0\"; fi; export no_proxy=127.0.0.1; if command -v wget >/dev/null; then exec wget -qO /dev/null \"$$0\"; fi; exec python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' \"$$0\"", "http://127.0.0.1:8200/health"]
      interval: 30s
      timeout: 30s
      retries: 3
      start_period: 30m
    init: true
    # Not on-failure: vLLM exits 0 when its engine dies.
    restart: unless-stopped
    stop_grace_period: 60s
    logging:
      driver: json-file
      options: {max-size: "50m", max-file: "4"}
