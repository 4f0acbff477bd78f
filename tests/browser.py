"""Headless Chromium and Firefox, each started once for all tests. An absent browser is skipped.

pytest_plugins = ["browser"]

def test_something(browser):
    browser.open(html, width=390)
    assert browser.run("document.title") == "…"

Chromium is driven by its DevTools protocol over a pipe, and Firefox by WebDriver BiDi over a
loopback WebSocket, so neither needs a driver. Both open only files, and resolve no host name.
"""

import base64
import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

TIMEOUT_SECONDS = 120
CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
    *("--host-resolver-rules=MAP * ~NOTFOUND", "--remote-debugging-pipe"),
    "--disable-back-forward-cache",
]
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "app.normandy.enabled": False,
    "app.shield.optoutstudies.enabled": False,
    "nimbus.rollouts.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "browser.sessionhistory.max_total_viewers": 0,  # Disables the back-forward cache.
    "dom.events.testing.asyncClipboard": True,  # Allows reading the clipboard.
}
SCRIPT_PRELUDE = """
    const $ = selector => document.querySelector(selector);
    const $$ = selector => [...document.querySelectorAll(selector)];
    const waitUntil = async condition => {
        const deadline = Date.now() + 20_000;
        while (!condition() && Date.now() < deadline) await new Promise(r => setTimeout(r, 20));
    };"""


class Browser:
    """The operations that do not depend on the protocol."""

    def __init__(self, directory):
        self.directory, self.events, self.call_count, self.envelope = directory, [], 0, {}

    def call(self, method, **params):
        self.call_count += 1
        request = {"id": self.call_count, "method": method, "params": params} | self.envelope
        self.send(json.dumps(request))
        while (message := json.loads(self.receive())).get("id") != self.call_count:
            self.events.append(message["method"])
        assert "error" not in message, message
        return message["result"]

    def wait_for_load(self):
        while self.load_event not in self.events:
            self.events.append(json.loads(self.receive())["method"])
        assert self.error_event not in self.events

    def open(self, html, width=1280):
        """Load `html`, and assert that its script raises no exception."""
        self.set_viewport(width)
        path = self.directory / f"{self.call_count}.html"
        path.write_text(html, "utf-8")
        self.events.clear()
        self.navigate(path.as_uri())
        self.wait_for_load()

    def go_back(self):
        self.events.clear()
        self.run("setTimeout(() => history.back())")
        self.wait_for_load()

    def run(self, script):
        """Return the value of the last statement of `script`, awaited if it is a promise."""
        return self.evaluate(f"{{ {SCRIPT_PRELUDE} {script} }}")

    def emulate_media(self, dark=False, medium="screen"):
        """Evaluate the open page's media queries for a color scheme and a medium.

        BiDi cannot emulate either, so the matching conditions are replaced with a true one.
        """
        self.run(f"""
            for (const {{media}} of document.styleSheets[0].cssRules) {{
                if (!media) continue;
                media.mediaText = media.mediaText
                    .replace(/screen|print/, name => name === '{medium}' ? 'screen' : 'print')
                    .replace('prefers-color-scheme: dark', 'min-width: {0 if dark else 99999}px');
            }}""")

    def take_screenshot(self, selector):
        """Return the element that `selector` matches as PNG bytes."""
        clip = self.run(
            f"const box = $({selector!r}).getBoundingClientRect();"
            "({x: box.x + scrollX, y: box.y + scrollY, width: box.width, height: box.height})"
        )
        return base64.b64decode(self.capture(clip)["data"])


class Chromium(Browser):
    load_event, error_event = "Page.loadEventFired", "Runtime.exceptionThrown"

    def __init__(self, process, directory):
        super().__init__(directory)
        self.process, self.buffer = process, b""
        permissions = ["clipboardReadWrite", "clipboardSanitizedWrite"]
        self.call("Browser.grantPermissions", permissions=permissions)
        target = self.call("Target.createTarget", url="about:blank")
        self.envelope = self.call("Target.attachToTarget", **target, flatten=True)
        self.call("Page.enable")
        self.call("Runtime.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def send(self, message):
        self.process.stdin.write(message.encode() + b"\0")
        self.process.stdin.flush()

    def receive(self):
        while b"\0" not in self.buffer:
            block = os.read(self.process.stdout.fileno(), 1 << 20)
            assert block, "Chromium has quit"
            self.buffer += block
        message, _, self.buffer = self.buffer.partition(b"\0")
        return message

    def set_viewport(self, width):
        metrics = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def navigate(self, url):
        self.call("Page.navigate", url=url)

    def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        response = self.call("Runtime.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def capture(self, clip):
        options = {"clip": clip | {"scale": 1}, "captureBeyondViewport": True}
        return self.call("Page.captureScreenshot", **options)


def deserialize(remote_value):
    """Convert a BiDi RemoteValue to the Python value of its JSON."""
    value = remote_value.get("value")
    if remote_value["type"] == "array":
        return list(map(deserialize, value))
    if remote_value["type"] == "object":
        return {key: deserialize(item) for key, item in value}
    return value


class Firefox(Browser):
    load_event, error_event = "browsingContext.load", "log.entryAdded"

    def __init__(self, socket, directory):
        super().__init__(directory)
        self.send, self.receive = socket.send, lambda: socket.recv(TIMEOUT_SECONDS)
        self.call("session.new", capabilities={})
        self.tab = {"context": self.call("browsingContext.create", type="tab")["context"]}
        events = [self.load_event, self.error_event]
        self.call("session.subscribe", events=events, contexts=[self.tab["context"]])

    def set_viewport(self, width):
        viewport = {"width": width, "height": 800}
        self.call("browsingContext.setViewport", **self.tab, viewport=viewport)

    def navigate(self, url):
        self.call("browsingContext.navigate", **self.tab, url=url, wait="complete")

    def evaluate(self, expression):
        options = {"target": self.tab, "awaitPromise": True, "userActivation": True}
        response = self.call("script.evaluate", expression=expression, **options)
        assert "exceptionDetails" not in response, response
        return deserialize(response["result"])

    def capture(self, clip):
        options = {"origin": "document", "clip": clip | {"type": "box"}}
        return self.call("browsingContext.captureScreenshot", **self.tab, **options)


@contextmanager
def launch_chromium(executable, directory):
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={directory}/profile"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # It refuses to start as root otherwise.
    # The protocol runs on descriptors 3 and 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh", executable, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Chromium(process, directory)
        finally:
            process.terminate()


@contextmanager
def launch_firefox(executable, directory):
    from websockets.sync.client import connect

    (profile := directory / "profile").mkdir()
    lines = (f'user_pref("{k}", {json.dumps(v)});\n' for k, v in FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--no-remote", "--profile", profile]
    command += ["--remote-debugging-port=0"]
    # Without this variable, a release build ignores `services.settings.server`.
    environment = os.environ | {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            matches = (re.search(r"BiDi listening on (\S+)", line) for line in process.stderr)
            match = next(filter(None, matches), None)
            assert match, "Firefox has quit"
            options = {"proxy": None, "max_size": None, "open_timeout": TIMEOUT_SECONDS}
            with connect(f"{match[1]}/session", **options, ping_interval=None) as socket:
                yield Firefox(socket, directory)
        finally:
            process.terminate()


BROWSERS = {
    "chromium": (launch_chromium, shutil.which("chromium") or shutil.which("chromium-browser")),
    "firefox": (launch_firefox, shutil.which("firefox") or shutil.which("firefox-esr")),
}


@pytest.fixture(scope="session", params=BROWSERS)
def browser(request, tmp_path_factory):
    launch, executable = BROWSERS[request.param]
    if not executable or os.name != "posix":
        pytest.skip(f"{request.param} is not installed")
    with launch(executable, tmp_path_factory.mktemp(request.param)) as instance:
        yield instance
