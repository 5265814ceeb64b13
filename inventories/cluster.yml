# Hosts for the playbooks whose replicas span machines.
#   infdeploy render -i cluster.yml deepseek-two-nodes.yml -o preview    # touches no host
all:
  vars:
    ansible_user: deploy
  children:
    h100:
      # infdeploy_address is on the network that the ranks are to use.
      hosts:
        gpu01.example.com: {infdeploy_address: 192.0.2.1}
        gpu02.example.com: {infdeploy_address: 192.0.2.2}
      vars:
        infdeploy_gpus: {type: h100, count: 8}
    edge:
      hosts:
        lb1.example.com:
    sparks:
      hosts:
        spark1.example.com: {infdeploy_address: 192.0.2.21}
        spark2.example.com: {infdeploy_address: 192.0.2.22}
      vars:
        infdeploy_gpus: {type: gb10, count: 1}
