import contextlib
import shutil

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def browser():
    """A tab of the machine's own Chromium, which can look up no name."""
    options = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
        with contextlib.closing(chromium):
            yield chromium.new_page()
