# Your GPU machines, as an Ansible inventory. What runs on them is in playbooks/site.yml.
#   infdeploy render -i prod.yml -o preview    # touches no host
#   infdeploy plan -i prod.yml
#   infdeploy up -i prod.yml
all:
  vars:
    ansible_user: deploy
  children:
    gpu:
      hosts:
        gpu[01:02].example.com:
      vars:
        infdeploy_runtime: compose  # or systemd, or supervisor
        infdeploy_gpus: {type: h100, count: 8}
