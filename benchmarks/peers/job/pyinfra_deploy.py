from pyinfra import config, host
from pyinfra.operations import files, server, systemd
from pyinfra.operations.util import any_changed

config.SUDO = True
NAME, PORT = "infdeploy-peer", 8000

files.directory(f"/etc/{NAME}", mode="755")
env = files.template("env.j2", f"/etc/{NAME}/server.env", mode="600", server_port=PORT)
unit = files.template("unit.j2", f"/etc/systemd/system/{NAME}.service", unit_name=NAME, level=host.data.level)
server.shell(f"systemctl daemon-reload && systemctl restart {NAME}", _if=any_changed(env, unit))
systemd.service(NAME, running=True, enabled=True)
server.shell(f"timeout 60 sh -c 'until curl -sf http://127.0.0.1:{PORT}/health; do sleep 0.05; done'")
