"""Takes the README's picture of `health --html`, on a lab fleet with planted faults. Needs the lab and Chromium."""

import tempfile
from pathlib import Path

from tests.harness.browser import browser
from tests.harness.lab import Lab
from tests.harness.project import CHECKOUT, Project, service


def standin(name, seconds, **keys):
    return service(name, env={"STANDIN_TOKEN_SECONDS": seconds, "STANDIN_FAULT_FILE": f"/etc/{name}.faults"}, **keys)


def main():
    with Lab(("gpu1", "gpu2", "gpu3", "gpu4")) as lab, tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder), lab)
        project.inventory(lab.hosts, infdeploy_gpus={"type": "h100", "count": 8})
        project.playbook(standin("chat", "0.012", gpus=4), standin("coder", "0.008", gpus=2, port=8100))
        project.run("up")
        lab.hosts[1].write("/etc/chat.faults", "hang")
        lab.hosts[2].write("/etc/coder.faults", "slow")
        project.run("health", "--timeout", "5", "--html", "health.html", status=1)
        with browser() as tab:
            tab.set_viewport_size({"width": 1280, "height": 900})
            tab.goto((project.folder / "health.html").as_uri())
            plots = tab.locator(".plots").bounding_box()
            clip = {"x": 0, "y": 0, "width": 1280, "height": plots["y"] + plots["height"] + 20}
            tab.screenshot(path=CHECKOUT / "docs/health.png", clip=clip, full_page=True)


if __name__ == "__main__":
    main()
