"""`toolbound demo --serve` in a process. As a script, it takes the README's picture of the console."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from warm import warm_python


@contextmanager
def demo(**env):
    """The process, and the link that it printed."""
    own = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    command = [warm_python(), "-m", "toolbound", "demo", "--serve"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=own | env, encoding="utf-8", **pipes) as process:
        try:
            link = next((line.strip() for line in process.stdout if line.startswith("http")), None)
            assert link, process.stderr.read()
            yield process, link
        finally:
            process.terminate()


def take_picture(path):
    from browsing import Console, chromium
    from PIL import Image
    from playwright.sync_api import expect

    with demo() as (_, link), chromium() as browser:
        console = Console(browser, link, viewport={"width": 1100, "height": 1020})
        console.page.goto(link)
        console.cards.first.wait_for()
        expect(console.page.locator("[data-paused]")).to_have_count(0)
        console.page.screenshot(path=path, animations="disabled")
    # A palette keeps the file small.
    Image.open(path).convert("RGB").quantize(256, dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    take_picture(Path(__file__).parent.parent / "docs" / "images/console.png")
