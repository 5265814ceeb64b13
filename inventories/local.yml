# A small model on this machine, with no GPU, root, Docker or sshd:
#   infdeploy up -i local.yml
all:
  hosts:
    localhost:
      ansible_connection: local
      infdeploy_runtime: supervisor
      infdeploy_services:
        - name: demo
          template: smollm2-135m-transformers.json
          port: 8000
          install:
            pip: ["torch==2.13.0", "transformers[serving]==5.27.1"]
            # PyTorch's CPU build is gigabytes smaller than the one on PyPI.
            optional_index_urls: ["https://download.pytorch.org/whl/cpu"]
          checks:
            - {prompt: "What is the capital of France?", expect: "Paris"}
