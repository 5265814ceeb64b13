# The account `ninfer` exists on both hosts, and can log in from the first to the second without being asked anything.
- name: glm
  hosts: sparks
  nodes: [spark1.example.com, spark2.example.com]
  template: glm-5.3-flash-two-sparks-ninfer.toml
  executable: /opt/ninfer/apps/ninfer-serve
  user: ninfer
  checks:
    - {prompt: "What is the capital of France?", expect: "Paris"}
