"""Reaches into a pod through the API server, as `kubectl port-forward` and `kubectl exec` do.

These calls block, and use the official client, which speaks the API server's WebSocket protocols.
"""

import http.client
import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager

import urllib3
import websocket
from kubernetes import client, stream

from lakestream_operator.kube.client import KubeError

TIMEOUT = 20
_COMMAND_TIMEOUT = 300


class PodTunnel:
    """Calls a port of one pod, or runs a command in it."""

    def __init__(self, core: client.CoreV1Api, namespace: str, pod: str) -> None:
        self._core, self._namespace, self._pod = core, namespace, pod

    def call(self, port: int, path: str, token: str, body: bytes | None, *, tls: bool) -> bytes:
        """Sends a GET, or a POST of `body`, through a forwarded port, and returns the answer."""
        with explained(f"forward a port to pod {self._pod}"):
            forward = self._core.connect_get_namespaced_pod_portforward
            tunnel = stream.portforward(forward, self._pod, self._namespace, ports=str(port))
            connection = http.client.HTTPConnection(self._pod, port)
            try:
                connection.sock = tunnel.socket(port).dup()
                connection.sock.settimeout(TIMEOUT)
                if tls:
                    # The API server vouches for the pod at the other end, whatever its certificate.
                    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
                    connection.sock = context.wrap_socket(connection.sock)
                headers = {"Authorization": f"Bearer {token}"}
                connection.request("GET" if body is None else "POST", path, body, headers)
                response = connection.getresponse()
                answer = response.read()
            finally:
                connection.close()
                tunnel.close()
        if response.status != 200:
            text = answer.decode(errors="replace")
            raise KubeError(0, f"pod {self._pod} answered {response.status}: {text}")
        return answer

    def run(self, container: str, program: str, *arguments: str) -> bytes:
        """Returns the program's output. If it fails, raises with its last line of errors."""
        with explained(f"run a command in pod {self._pod}"):
            session = stream.stream(
                self._core.connect_get_namespaced_pod_exec,
                self._pod,
                self._namespace,
                container=container,
                command=[program, *arguments],
                stdout=True,
                stderr=True,
                binary=True,  # As text, a letter that is split over two frames is lost.
                _preload_content=False,
            )
            session.run_forever(_COMMAND_TIMEOUT)
            if session.is_open():
                session.close()
                raise KubeError(0, f"pod {self._pod} gave no answer in {_COMMAND_TIMEOUT} s")
            output, errors = session.read_stdout(0), session.read_stderr(0).decode(errors="replace")
            outcome = json.loads(session.read_channel(stream.ws_client.ERROR_CHANNEL) or "{}")
        if outcome.get("status") != "Success":
            lines = errors.strip().splitlines() or [outcome.get("message", "the connection broke")]
            raise KubeError(0, lines[-1].removeprefix(f"{program}: "))
        return bytes(output)


@contextmanager
def explained(action: str) -> Iterator[None]:
    """Turns an error of the official client into a `KubeError` that names the action."""
    try:
        yield
    except client.ApiException as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # The client wraps even that.
            raise error.__context__ from None
        cause = str(error.reason).partition(" -+-+- ")[0]  # What follows is the whole response.
        raise KubeError(0, f"cannot {action}: {cause}") from None
    except urllib3.exceptions.MaxRetryError as error:
        raise KubeError(0, f"cannot reach the Kubernetes API server: {error.reason}") from None
    except (OSError, http.client.HTTPException, websocket.WebSocketException) as error:
        raise KubeError(0, f"cannot {action}: {error}") from None
    except urllib3.exceptions.HTTPError as error:
        raise KubeError(0, f"cannot reach the Kubernetes API server: {error}") from None
