"""The two ways to give a trace to Perfetto's interface. With both, it stays on the user's machine."""

import base64
import gzip
import http.server
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from html import escape
from typing import Any
from urllib.parse import quote

from piper.errors import PiperError

ORIGIN = "https://ui.perfetto.dev"
PORT = 9001
"""The interface's security policy lets it fetch from this port of the loopback address."""

# The new window answers PONG once it can take a trace.
_ON_CLICK = f"""
const button = this, target = window.open('{ORIGIN}');
if (!target) {{ button.textContent = 'Allow pop-ups, and click again'; return; }}
const buffer = Uint8Array.from(atob(button.dataset.trace), c => c.charCodeAt(0)).buffer;
const asking = setInterval(() => target.closed ? stop() : target.postMessage('PING', '{ORIGIN}'), 100);
function stop() {{ clearInterval(asking); window.removeEventListener('message', answer); }}
function answer(event) {{
  if (event.source !== target || event.data !== 'PONG') return;
  stop();
  const trace = {{buffer, title: button.dataset.title, fileName: 'step.pftrace.gz'}};
  target.postMessage({{perfetto: trace}}, '{ORIGIN}');
}}
window.addEventListener('message', answer);
"""


def button(trace: bytes, title: str, style: str) -> str:
    """Returns an HTML button that holds a trace, and passes it to a new window of Perfetto."""
    packed = base64.b64encode(gzip.compress(trace, 6, mtime=0)).decode()
    return (
        f'<button type="button" style="{style}" data-title="{escape(title)}" data-trace="{packed}" '
        f'onclick="{escape(_ON_CLICK)}">Open in Perfetto</button>'
    )


class TraceServer:
    """A server for one file. Its address holds a secret, as other users can reach loopback too."""

    def __init__(self, data: bytes, name: str, port: int) -> None:
        path, server = f"/{secrets.token_urlsafe(16)}/{quote(name, safe='')}", self
        self.taken = False

        class Handler(http.server.BaseHTTPRequestHandler):
            timeout = 60

            def answer(self) -> bool:
                is_right = secrets.compare_digest(self.path.encode(), path.encode())
                self.send_response(200 if is_right else 404)
                if is_right:
                    self.send_header("Access-Control-Allow-Origin", ORIGIN)
                    self.send_header("Access-Control-Allow-Private-Network", "true")
                    self.send_header("Content-Type", "application/octet-stream")
                    self.send_header("Cache-Control", "no-store")
                has_body = is_right and self.command != "OPTIONS"
                self.send_header("Content-Length", str(len(data) if has_body else 0))
                self.end_headers()
                return is_right

            do_HEAD = do_OPTIONS = answer

            def do_GET(self) -> None:
                if self.answer():
                    self.wfile.write(data)
                    server.taken = True

            def log_message(self, *arguments: Any) -> None:
                pass

        # Browsers open connections on which they ask nothing, so each gets a thread.
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self._server.timeout = 0.1
        self.address = f"http://127.0.0.1:{self._server.server_port}{path}"
        self.link = f"{ORIGIN}/#!/?url={quote(self.address, safe=':/')}"

    def wait(self) -> None:
        while not self.taken:
            self._server.handle_request()

    def close(self) -> None:
        self._server.server_close()


@contextmanager
def serving(data: bytes, name: str, port: int = PORT) -> Iterator[TraceServer]:
    """Listens on a loopback port during the block. `wait` on the result serves the file."""
    try:
        server = TraceServer(data, name, port)
    except OSError as error:
        raise PiperError(
            f"Cannot listen on port {port}: {error.strerror}.\n"
            f"End what uses it, or drop the file on {ORIGIN}."
        ) from error
    with closing(server):
        yield server
