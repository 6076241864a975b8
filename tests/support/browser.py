"""Headless Chromium on the laptop, through WebDriver."""

import json
import re
from contextlib import contextmanager

FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--window-size=1300,900"]
FLAGS += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def browser(laptop, url):
    """Gives a function that fetches the page's `source` or `screenshot`."""
    driver = laptop.start("chromedriver", "--port=0")
    port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))

    def ask(path, *options):
        return json.loads(laptop.call("curl", "-s", *options, f"http://127.0.0.1:{port}/session{path}").stdout)["value"]

    try:
        wanted = {"capabilities": {"alwaysMatch": {"goog:chromeOptions": {"args": FLAGS}}}}
        session = ask("", "--json", json.dumps(wanted))["sessionId"]
        try:
            ask(f"/{session}/url", "--json", json.dumps({"url": url}))
            yield lambda what: ask(f"/{session}/{what}")
        finally:
            ask(f"/{session}", "-XDELETE")
    finally:
        driver.kill()
        driver.wait()
