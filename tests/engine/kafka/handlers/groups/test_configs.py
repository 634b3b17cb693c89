"""Groups' configs over the wire, and the members of the consumer protocol that follow them."""

import contextlib

import pytest
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    ConfigSource,
    ResourceType,
)

from lakestream.api.users import Operation, Rule
from lakestream.groups import classic
from lakestream.kafka.wire.errors import Code
from tests.engine.kafka.handlers.groups.test_consumer_protocol import Consumer
from tests.support.brokers import running_cluster
from tests.support.security import log_in, user
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE
from tests.support.wire import Wire

GROUP = 32
SET, DELETE, APPEND = range(3)
SESSION, INTERVAL = "consumer.session.timeout.ms", "consumer.heartbeat.interval.ms"
DEFAULTS = {SESSION: "45000", INTERVAL: "5000"}


@pytest.fixture
def wire(pair):
    with Wire(pair.brokers[0].address) as wire:
        yield wire


def amend(wire, name, *changes, **fields):
    entries = [{"config_operation": op, "name": key, "value": value} for op, key, value in changes]
    resource = {"resource_type": GROUP, "resource_name": name, "configs": entries}
    return (
        wire.call("IncrementalAlterConfigs", 1, resources=[resource], **fields)
        .responses[0]
        .error_code
    )


def values(wire, name):
    """Returns the configs, or the code of the refusal."""
    resource = {"resource_type": GROUP, "resource_name": name, "configuration_keys": None}
    (result,) = wire.call("DescribeConfigs", 4, resources=[resource]).results
    return result.error_code or {entry.name: entry.value for entry in result.configs}


def listed(wire):
    reply = wire.call("ListConfigResources", 1, resource_types=[GROUP])
    return [each.resource_name for each in reply.config_resources]


def test_members_follow_configs_that_come_before_the_group_and_outlast_it(pair, wire, name):
    admin = AdminClient({"bootstrap.servers": pair.brokers[1].address})
    entry = ConfigEntry(INTERVAL, "2000", incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource(ResourceType.GROUP, name, incremental_configs=[entry])
    admin.incremental_alter_configs([resource], request_timeout=DEADLINE)[resource].result()
    found = admin.describe_configs([resource], request_timeout=DEADLINE)[resource].result()
    assert {key: (each.value, ConfigSource(each.source)) for key, each in found.items()} == {
        SESSION: ("45000", ConfigSource.DEFAULT_CONFIG),
        INTERVAL: ("2000", ConfigSource.GROUP_CONFIG),
    }
    member = Consumer([wire], name, "a")
    assert member.join("t").heartbeat_interval_ms == member.beat().heartbeat_interval_ms == 2000
    assert not amend(wire, name, (SET, INTERVAL, "50000"), (SET, SESSION, "60000"))
    assert member.beat().heartbeat_interval_ms == member.beat().heartbeat_interval_ms == 50_000
    member.beat(member_epoch=-1)
    assert not wire.call("DeleteGroups", 2, groups_names=[name]).results[0].error_code
    assert values(wire, name) == {SESSION: "60000", INTERVAL: "50000"}
    only = [{"name": SESSION, "value": "7000"}]
    replaced = [{"resource_type": GROUP, "resource_name": name, "configs": only}]
    assert not wire.call("AlterConfigs", 2, resources=replaced).responses[0].error_code
    assert (values(wire, name), name in listed(wire)) == (DEFAULTS | {SESSION: "7000"}, True)
    assert not amend(wire, name, (DELETE, SESSION, None))
    assert not amend(wire, name, (SET, SESSION, "7000"), validate_only=True)
    assert (values(wire, name), name in listed(wire)) == (DEFAULTS, False)


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ((SET, "share.session.timeout.ms", "50000"), Code.INVALID_CONFIG),
        ((SET, SESSION, "5999"), Code.INVALID_CONFIG),
        ((SET, SESSION, "1800001"), Code.INVALID_CONFIG),
        ((SET, SESSION, "soon"), Code.INVALID_CONFIG),
        ((SET, INTERVAL, "999"), Code.INVALID_CONFIG),
        ((SET, INTERVAL, "45000"), Code.INVALID_CONFIG),
        ((APPEND, INTERVAL, "2000"), Code.INVALID_CONFIG),
        ((SET, INTERVAL, None), Code.INVALID_REQUEST),
    ],
)
def test_a_bad_config_changes_nothing(wire, name, change, code):
    assert amend(wire, name, change) == code
    assert (values(wire, name), name in listed(wire)) == (DEFAULTS, False)


def test_a_tenant_configures_only_its_own_groups(tmp_path, monkeypatch):
    reader_rules = [Rule((Operation.READ,), group="g")]
    users = user("shop.reader", reader_rules), user("shop.owner"), user("bank.owner")
    change = SET, INTERVAL, "2000"
    with (
        running_cluster(Stores.embedded(tmp_path), count=1, authentication=True) as running,
        contextlib.ExitStack() as stack,
    ):
        running.edit(lambda draft: [draft.put_user(each) for each in users])
        reader, owner, bank = (
            log_in(stack.enter_context(Wire(running.bootstrap)), each.name) for each in users
        )
        assert not amend(bank, "g", change)  # The name is still free.
        member = Consumer([owner], "g", "a")
        assert member.join("t").heartbeat_interval_ms == member.beat().heartbeat_interval_ms == 5000
        refusals = amend(bank, "g", change), values(bank, "g"), amend(reader, "g", change)
        assert {*refusals, values(reader, "h")} == {Code.GROUP_AUTHORIZATION_FAILED}
        assert (values(reader, "g"), listed(owner)) == (DEFAULTS, [])
        monkeypatch.setattr(classic, "MAX_GROUPS_OF_NAMESPACE", 2)
        codes = [amend(owner, each, change) for each in "ghih"]
        assert codes == [Code.NONE, Code.NONE, Code.POLICY_VIOLATION, Code.NONE]
        assert (listed(owner), listed(reader)) == (["g", "h"], ["g"])
