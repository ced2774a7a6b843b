"""A real Chromium, driven through the pipe of its DevTools protocol."""

import itertools
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.missing import give_up

FLAGS = (
    "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run --hide-scrollbars "
    "--disable-background-networking --disable-component-update --disable-sync --disable-dev-shm-usage"
)


class Tab:
    def __init__(self, process):
        self._process, self._numbers, self._unread, self._session = process, itertools.count(1), b"", {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        request = {"id": next(self._numbers), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        while (message := self._next_message()).get("id") != request["id"]:
            pass
        return message["result"]

    def open(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        while not self.heard("Page.loadEventFired"):
            self._next_message()

    def set_width(self, width):
        self.call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )

    def value_of(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def _next_message(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read(1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        text, _, self._unread = self._unread.partition(b"\0")
        self.events.append(json.loads(text))
        return self.events[-1]


@contextmanager
def browser_tab(profile):
    if not (program := shutil.which("chromium")):
        give_up("chromium is not installed")
    flags = [*FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    on_its_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *flags]
    # It ends when its pipe is closed.
    with subprocess.Popen(on_its_pipes, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Tab(process)
