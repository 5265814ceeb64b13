- hosts: all
  become: true
  gather_facts: false
  vars: {unit_name: infdeploy-peer, server_port: 8000}
  tasks:
    - ansible.builtin.file: {path: "/etc/{{ unit_name }}", state: directory, mode: "0755"}
    - ansible.builtin.template: {src: env.j2, dest: "/etc/{{ unit_name }}/server.env", mode: "0600"}
      register: env
    - ansible.builtin.template: {src: unit.j2, dest: "/etc/systemd/system/{{ unit_name }}.service", mode: "0644"}
      register: unit
    - ansible.builtin.systemd_service:
        name: "{{ unit_name }}"
        enabled: true
        daemon_reload: "{{ unit.changed }}"
        state: "{{ 'restarted' if env.changed or unit.changed else 'started' }}"
    - ansible.builtin.uri: {url: "http://127.0.0.1:{{ server_port }}/health"}
      register: health
      until: health.status == 200
      retries: 60
      delay: 0
