"""infdeploy beside Ansible, Mitogen and pyinfra, and on large fleets. Needs the lab: run it as `make bench`."""
