"""How Kubernetes objects are held and addressed. Plans import this, so it does no I/O."""

from typing import Any, NamedTuple

Body = dict[str, Any]  # An object as the API server sends it.
ObjectKey = tuple[str, str, str]  # Its kind, namespace and name.

# The operator's name as a field manager and a user agent, and in the managed-by label.
MANAGER = "lakestream-operator"


class ApiResource(NamedTuple):
    """Where the API server serves one kind."""

    api_version: str
    plural: str

    def path(self, namespace: str | None) -> str:
        """The URL path of the kind's objects in one namespace, or in all."""
        root = f"/{'apis' if '/' in self.api_version else 'api'}/{self.api_version}"
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{root}{scope}/{self.plural}"
