"""Stand-ins for the Iceberg catalog servers that cannot be installed.

The REST one keeps its tables in PyIceberg's SQL catalog and parses requests with PyIceberg's
models. The Hive one speaks real Thrift through the metastore's generated processor.
"""

import contextlib
import copy
import itertools
import json
import socketserver
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from hive_metastore import ThriftHiveMetastore, ttypes
from pyiceberg import exceptions
from pyiceberg.catalog.rest import CreateTableRequest
from pyiceberg.table import CommitTableRequest
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.transport import TSocket, TTransport


@contextlib.contextmanager
def serving(server):
    server.daemon_threads = True
    thread = threading.Thread(target=server.serve_forever, args=(0.02,))
    thread.start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def json_server(answer):
    """`answer(method, path, headers, body)` gives a status and a body, or None to hang up."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if reply := answer(self.command, urlsplit(self.path).path, self.headers, body):
                content = json.dumps(reply[1]).encode() if self.command != "HEAD" else b""
                self.send_response(reply[0])
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_HEAD = do_POST = do_PATCH = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", 0), Handler)


class RestCatalogServer:
    def __init__(self, catalog):
        self.catalog = catalog
        self.tokens = set()
        self.credential = None
        self.vended = {}
        self.lose_commit_replies = False
        self.commits = 0
        self._serial = itertools.count()

    def answer(self, method, path, headers, body):
        if path == "/v1/oauth/tokens":
            form = parse_qs(body.decode())
            if f"{form['client_id'][0]}:{form['client_secret'][0]}" != self.credential:
                return 401, {"error": "invalid_client"}
            self.tokens.add(token := f"issued-{next(self._serial)}")
            return 200, {"access_token": token, "token_type": "bearer"}
        if headers.get("Authorization", "").removeprefix("Bearer ") not in self.tokens:
            return _error(401, "NotAuthorizedException")
        try:
            return self._route(method, [unquote(part) for part in path.split("/")[2:]], body)
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError) as error:
            return _error(404, type(error).__name__)
        except (
            exceptions.CommitFailedException,
            exceptions.TableAlreadyExistsError,
            exceptions.NamespaceAlreadyExistsError,
        ) as error:
            return _error(409, type(error).__name__)

    def _route(self, method, parts, body):
        catalog = self.catalog
        match method, parts:
            case "GET", ["config"]:
                return 200, {"defaults": {}, "overrides": {}}
            case "GET", ["namespaces"]:
                return 200, {"namespaces": catalog.list_namespaces()}
            case "POST", ["namespaces"]:
                namespace = tuple(json.loads(body)["namespace"])
                if namespace[1:]:
                    catalog.load_namespace_properties(namespace[:-1])
                catalog.create_namespace(namespace)
                return 200, {"namespace": namespace}
            case "GET", ["namespaces", name]:
                properties = catalog.load_namespace_properties(tuple(name.split("\x1f")))
                return 200, {"namespace": name.split("\x1f"), "properties": properties}
            case "POST", ["namespaces", namespace, "tables"]:
                new = CreateTableRequest.model_validate({"location": None, **json.loads(body)})
                table = catalog.create_table(
                    (*namespace.split("\x1f"), new.name),
                    new.table_schema,
                    partition_spec=new.partition_spec,
                    sort_order=new.write_order,
                    properties=new.properties,
                )
            case "GET" | "POST", ["namespaces", namespace, "tables", name]:
                table = catalog.load_table((*namespace.split("\x1f"), name))
                if method == "POST":
                    self.commits += 1
                    change = CommitTableRequest.model_validate_json(body)
                    table = catalog.commit_table(table, change.requirements, change.updates)
                    if self.lose_commit_replies:
                        return None
            case _:
                return _error(400, "BadRequestException")
        metadata = json.loads(table.metadata.model_dump_json())
        located = {"metadata-location": table.metadata_location, "metadata": metadata}
        return 200, {**located, "config": self.vended}


def _error(status, kind):
    return status, {"error": {"message": kind, "type": kind, "code": status}}


class _Metastore:
    def __init__(self):
        self.databases, self.tables, self.locks = {}, {}, {}
        self._serial = itertools.count(1)

    def get_all_databases(self):
        return list(self.databases)

    def create_database(self, database):
        if self.databases.setdefault(database.name, database) is not database:
            raise ttypes.AlreadyExistsException(database.name)

    def get_database(self, name):
        if name not in self.databases:
            raise ttypes.NoSuchObjectException(name)
        return self.databases[name]

    def create_table(self, table):
        if self.tables.setdefault((table.dbName, table.tableName), table) is not table:
            raise ttypes.AlreadyExistsException(table.tableName)

    def get_table(self, database, name):
        if (database, name) not in self.tables:
            raise ttypes.NoSuchObjectException(name)
        return copy.deepcopy(self.tables[database, name])

    def alter_table_with_environment_context(self, database, name, table, _):
        assert (database, name) in self.locks.values()
        self.tables[database, name] = table

    def lock(self, request):
        (wanted,), lock_id = request.component, next(self._serial)
        if (wanted.dbname, wanted.tablename) in self.locks.values():
            return ttypes.LockResponse(lock_id, ttypes.LockState.NOT_ACQUIRED)
        self.locks[lock_id] = (wanted.dbname, wanted.tablename)
        return ttypes.LockResponse(lock_id, ttypes.LockState.ACQUIRED)

    def unlock(self, request):
        self.locks.pop(request.lockid, None)


def hive_server():
    processor = ThriftHiveMetastore.Processor(_Metastore())

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            link = TSocket.TSocket()
            link.setHandle(self.request)
            protocol = TBinaryProtocol(TTransport.TBufferedTransport(link))
            with contextlib.suppress(TTransport.TTransportException):
                while True:
                    processor.process(protocol, protocol)

    return socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
