"""chdb, the ClickHouse engine, behind the part of ClickHouse's HTTP interface that is used.

It also has `/fault/<name>`: with `down` it drops every connection, with `mute` it does so from
the answer to the next insert of rows, and `none` ends either.
"""

import base64
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

USER, PASSWORD = "lakestream", "marker pässword"
LOGIN = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
DATA = "data?config-file=config.xml"
ARROW_INSERT = b" FORMAT ArrowStream\n"
# Parameters of the interface itself; the others are settings.
TRANSPORT = {"query", "query_id", "database", "wait_end_of_query", "client_protocol_version"}


class Front(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    turn = threading.Lock()
    fault = "none"

    def do_GET(self):
        if self.path.startswith("/fault/"):
            Front.fault = self.path.rpartition("/")[2]
        self.answer(200, b"Ok.\n")

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if Front.fault == "down":
            self.close_connection = True
        elif self.headers["Authorization"] != LOGIN:
            self.answer(403, b"Code: 516. DB::Exception: Authentication failed.", "516")
        else:
            try:
                with self.turn:
                    result = self.run(dict(parse_qsl(urlsplit(self.path).query)), body)
            except Exception as error:
                self.answer(500, str(error).encode(), str(error).partition(".")[0][6:12].strip())
                return
            statement = body.partition(ARROW_INSERT)[0]
            if (
                Front.fault == "mute"
                and statement.startswith(b"INSERT")
                and b"`__key`" in statement
            ):
                Front.fault, self.close_connection = "down", True
            else:
                self.answer(200, result)

    def run(self, parameters, body):
        import chdb

        session = chdb.connect(DATA)
        try:
            settings = [f"{k} = '{v}'" for k, v in parameters.items() if k not in TRANSPORT]
            if settings:
                session.query(f"SET {', '.join(settings)}")
            head, is_insert, data = body.partition(ARROW_INSERT)
            if is_insert and head.startswith(b"INSERT"):
                Path("insert").write_bytes(data)
                body = head + b" FROM INFILE 'insert' FORMAT ArrowStream"
            text, has_format, name = body.decode().rpartition("\n FORMAT ")
            query, name = (text, name) if has_format else (name, "TabSeparated")
            return session.query(query, name).bytes()
        finally:
            session.close()

    def answer(self, status, body, code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if self.close_connection:
            self.send_header("Connection", "close")
        if code:
            self.send_header("X-ClickHouse-Exception-Code", code)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    import chdb

    # chdb has no server id, so two fronts on one host differ only in this name.
    name = f"<display_name>chdb-{sys.argv[1]}</display_name>"
    backups = f"<backups><allowed_path>{Path.cwd()}/backups</allowed_path></backups>"
    Path("config.xml").write_text(f"<clickhouse>{name}{backups}</clickhouse>")
    with chdb.connect(DATA):  # The engine stops when its last session closes.
        ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Front).serve_forever()
