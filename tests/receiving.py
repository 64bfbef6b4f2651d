"""A loopback server that receives webhooks."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + "c2lnbmluZy1rZXktb2YtdGhlLXRlc3Rz"


class Receiver(ThreadingHTTPServer):
    """Gives the `answers`, each a status and a JSON body, and then 200. `posts` has paths, headers and bodies."""

    def __init__(self, *answers):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.posts = list(answers), []
        self.url = f"http://127.0.0.1:{self.server_port}/hook/t0ken"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def bodies(self):
        return [json.loads(body) for _, _, body in self.posts]

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        status, answer = self.server.answers.pop(0) if self.server.answers else (200, {"code": 0})
        self.server.posts.append((self.path, dict(self.headers), body))
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *args):
        pass
