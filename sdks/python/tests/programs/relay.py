"""`relay.py URL KEY` prints a port, and passes requests from there to the URL with the key added."""

import http.client
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Relay(BaseHTTPRequestHandler):
    def relay(self):
        server = http.client.HTTPConnection(urlsplit(sys.argv[1]).netloc)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.request(self.command, self.path, body, {**self.headers, "Authorization": f"Bearer {sys.argv[2]}"})
        reply = server.getresponse()
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        while chunk := reply.read1():
            self.wfile.write(chunk)

    do_GET = do_POST = do_DELETE = relay


with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as listener:
    print(listener.server_port, flush=True)
    listener.serve_forever()
