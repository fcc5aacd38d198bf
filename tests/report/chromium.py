"""One tab of headless Chromium, driven by the DevTools protocol over a pair of pipes."""

import base64
import json
import os
import select
import shutil
import subprocess

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage --remote-debugging-pipe"
)
_PATIENCE = 120  # seconds
_KEY_CODES = {"Tab": 9, "Enter": 13, "ArrowUp": 38, "ArrowRight": 39, "ArrowDown": 40, "/": 191}
_SHIFT = 8


def find_chromium():
    """The program that CHROMIUM names, or else the first on PATH."""
    names = [os.environ["CHROMIUM"]] if os.environ.get("CHROMIUM") else _NAMES
    return next(filter(None, map(shutil.which, names)), None)


class Tab:
    def __init__(self, program, profile, width=1400, height=820):
        flags = [*_FLAGS.split(), f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
        # Chromium reads commands from descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", program, *flags]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        self._unread, self._calls, self._session, self._events = b"", 0, {}, []
        self._path = None
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(width, height)

    def resize(self, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def call(self, method, **params):
        self._calls += 1
        message = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != self._calls:
            self._events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            assert select.select([self._process.stdout], [], [], _PATIENCE)[0], "Chromium does not answer"
            piece = self._process.stdout.read(1 << 20)
            assert piece, "Chromium has ended"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def events(self, method):
        """Those since the page was opened."""
        return [event["params"] for event in self._events if event.get("method") == method]

    def errors(self):
        logged = [x["entry"] for x in self.events("Log.entryAdded") if x["entry"]["level"] == "error"]
        return self.events("Runtime.exceptionThrown") + logged

    def open(self, path, fragment=""):
        # A change of fragment alone would load nothing.
        urls = ["about:blank"] * (path == self._path) + [path.as_uri() + fragment]
        self._path = path
        for url in urls:
            self._events.clear()
            self.call("Page.navigate", url=url)
            while not self.events("Page.loadEventFired"):
                self._events.append(self._receive())
        self.settle()

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def settle(self):
        self.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done())))")

    def texts(self, selector):
        return self.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((x) => x.textContent)")

    def click(self, selector, text=""):
        """With the mouse, in the middle of the first element that holds the text."""
        x, y = self.evaluate(
            f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const element = all.find((x) => x.textContent.includes({json.dumps(text)}));
            element.scrollIntoView({{ block: "nearest", inline: "nearest" }});
            const box = element.getClientRects()[0];
            [box.x + box.width / 2, box.y + box.height / 2];
            }}"""
        )
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)
        self.settle()

    def type(self, text):
        self.call("Input.insertText", text=text)
        self.settle()

    def press(self, key, shift=False):
        event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key], "modifiers": _SHIFT * shift}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)
        self.settle()

    def wheel(self, selector, right=0, down=0):
        """Turns the mouse's wheel over an element, and waits until it has scrolled."""
        x, y = self.evaluate(
            f"""{{
            const element = document.querySelector({json.dumps(selector)});
            window.scrolled = new Promise((done) => (element.onscrollend = done, setTimeout(done, 5000)));
            const box = element.getBoundingClientRect();
            [box.x + box.width / 2, box.y + box.height / 2];
            }}"""
        )
        self.call("Input.dispatchMouseEvent", type="mouseWheel", x=x, y=y, deltaX=right, deltaY=down)
        self.evaluate("scrolled.then(() => null)")
        self.settle()

    def back(self):
        self.evaluate("new Promise((done) => (addEventListener('popstate', () => done()), history.back()))")
        self.settle()

    def sees(self, selector, text):
        """Whether both ends of the text, in the first element that holds it, are on the screen and not covered."""
        return self.evaluate(
            f"""{{
            const text = {json.dumps(text)};
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const element = all.find((x) => x.textContent.includes(text));
            const sees = (offset) => {{
              const nodes = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
              while (offset >= nodes.nextNode().length) offset -= nodes.currentNode.length;
              const range = new Range();
              range.setStart(nodes.currentNode, offset), range.setEnd(nodes.currentNode, offset + 1);
              const {{ x, y, width, height }} = range.getBoundingClientRect();
              return document.elementFromPoint(x + width / 2, y + height / 2) === nodes.currentNode.parentElement;
            }};
            const start = element?.textContent.indexOf(text);
            !!element && sees(start) && sees(start + text.length - 1);
            }}"""
        )

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])

    def close(self):
        self._process.stdin.close()  # at which Chromium shuts down
        try:
            self._process.wait(20)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._process.stdout.close()
