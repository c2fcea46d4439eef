"""A stand-in for S3 on loopback, with the two requests that a download makes."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@contextmanager
def object_store(objects):
    """Serves `objects`, which are bytes by key, in any bucket. Yields its address and the keys that were fetched."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            key = address.path[1:].partition("/")[2]
            if not key:
                prefix = parse_qs(address.query)["prefix"][0]
                listed = "".join(
                    f"<Contents><Key>{name}</Key><Size>{len(content)}</Size><LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                    for name, content in objects.items()
                    if name.startswith(prefix)
                )
                return self.answer(
                    200, f"<ListBucketResult><IsTruncated>false</IsTruncated>{listed}</ListBucketResult>".encode()
                )
            fetched.append(key)
            content = objects[key]
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            part = content[first : last + 1]
            return self.answer(206, part, f"bytes {first}-{first + len(part) - 1}/{len(content)}")

        def answer(self, status, content, content_range=None):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            if content_range:
                self.send_header("Content-Range", content_range)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
