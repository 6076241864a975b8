"""A server on loopback that takes Apprise's json:// notices."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.site import until

TOKEN = "t0kenOfTheWebhook"


class Inbox:
    def __init__(self):
        self.notices, self.refusals = [], 0
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"json://127.0.0.1:{self._http.server_port}/{TOKEN}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()

    def all_of(self, run):
        """Wait until the run's notifier has finished, and give the notices as `title: message`."""
        until(lambda: open(f"{run['dir']}/hpckit-notices").read().endswith("over\n"), "the last notice")  # noqa: SIM115
        return self.notices

    def close(self):
        self._http.shutdown()
        self._http.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        owner, notice = self.server.owner, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_refused, owner.refusals = owner.refusals > 0, owner.refusals - 1
        if not is_refused:
            owner.notices.append(f"{notice['title']}\n{notice['message']}")
        self.send_response(500 if is_refused else 200)
        self.end_headers()
