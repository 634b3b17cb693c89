"""Keeps a suspended cluster's `allowedNamespaces` and `security` as they were last applied.

Its other resources are still applied, and they depend on who is allowed and on how the brokers are
reached. So the admin token's Secret, without which nothing is applied, records those fields.
"""

import json

from pydantic import ValidationError

from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.workloads.naming import annotated, is_owned
from lakestream_operator.resources import GROUP, LakestreamCluster
from lakestream_operator.resources.cluster import ClusterSpec

_APPLIED = f"{GROUP}/applied"
_FIELDS = {"allowed_namespaces", "security"}


def with_record(token: Body, cluster: LakestreamCluster) -> Body:
    fields = cluster.spec.model_dump(include=_FIELDS, by_alias=True, exclude_none=True)
    return annotated(token, {_APPLIED: json.dumps(fields, sort_keys=True)})


def as_last_applied(cluster: LakestreamCluster, token: Body | None) -> LakestreamCluster:
    """The cluster with those two fields as the token's Secret recorded them."""
    if token is None or not is_owned(token, cluster):
        return cluster
    try:
        applied = ClusterSpec.model_validate_json(token["metadata"]["annotations"][_APPLIED])
    except (KeyError, ValidationError):
        return cluster
    return cluster.with_spec(**{name: getattr(applied, name) for name in _FIELDS})
