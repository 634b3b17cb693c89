"""Every advertised API, in every version, against the ACL on its row of the table."""

import re

import msgspec
import pytest

from lakestream.api.records import Record
from lakestream.api.topics import topic_id_bytes
from lakestream.api.users import Operation, Rule
from lakestream.kafka.handlers import apis
from lakestream.kafka.wire.errors import Code
from lakestream.records import batches
from tests.support.api_cases import (
    BATCH,
    BEFORE_LOGIN,
    CASES,
    LISTINGS,
    Target,
    codes,
    offset_fetch,
    topics,
)
from tests.support.brokers import running_cluster
from tests.support.security import log_in, user
from tests.support.stores import Stores
from tests.support.wire import Wire

READ, WRITE, CREATE, DELETE, DESCRIBE, ALTER = Operation
DENIED = {
    "topic": {Code.TOPIC_AUTHORIZATION_FAILED, Code.UNKNOWN_TOPIC_ID},
    "group": {Code.GROUP_AUTHORIZATION_FAILED},
}
APIS = {api.name: api for api in apis.APIS}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    with running_cluster(stores, count=1, authentication=True) as cluster:
        for name in ("shop.owner", "bank.anything"):
            cluster.edit(lambda draft, name=name: draft.put_user(user(name)))
        yield cluster


@pytest.fixture(scope="module")
def owner(cluster):
    with Wire(cluster.bootstrap) as wire:
        yield log_in(wire, "shop.owner")


@pytest.fixture
def target(owner, request):
    name = re.sub(r"\W", "-", request.node.name)
    target = Target(name, owner.create_topic(name))
    assert owner.produce(name, batches.encode([Record(b"secret")])).error_code == 0
    committed = owner.call(
        "OffsetCommit", 8, group_id=name, topics=topics(name, committed_offset=1)
    )
    assert codes(committed) == set()
    return target


def ask(cluster, username, api, versions, fields):
    with Wire(cluster.bootstrap) as wire:
        log_in(wire, username)
        return {version: wire.call(api, version, **fields) for version in versions}


def holder(cluster, operations_by_kind):
    """A user of the owner's namespace with these operations on every topic and group."""
    rules = [Rule(tuple(held), **{kind: "*"}) for kind, held in operations_by_kind.items()]
    rules.append(Rule((WRITE,), transactional_id="*"))
    cluster.edit(lambda draft: draft.put_user(user("shop.holder", rules)))
    return "shop.holder"


def all_but(kind, operation):
    # Any operation implies Describe.
    kept = () if operation is DESCRIBE else set(Operation) - {operation}
    return {"topic": Operation, "group": Operation, kind: kept}


def everything_about(owner, target):
    return msgspec.to_builtins(
        [
            [owner.list_offset(target.name, end) for end in (-1, -2)],
            owner.call("Metadata", 12, **CASES["Metadata"].request(target)).topics,
            owner.call("DescribeConfigs", 4, **CASES["DescribeConfigs"].request(target)),
            owner.call("OffsetFetch", 8, **offset_fetch(target)),
            owner.call("DescribeGroups", 5, groups=[target.name]),
        ]
    )


def versions_of(api):
    return range(APIS[api].min_version, APIS[api].max_version + 1)


def test_every_advertised_api_has_a_rule_here(owner):
    advertised = {apis.BY_KEY[entry.api_key] for entry in owner.call("ApiVersions", 3).api_keys}
    assert {api.name for api in advertised} == BEFORE_LOGIN | CASES.keys() | LISTINGS.keys()
    for name, case in (LISTINGS | CASES).items():
        acl = APIS[name].acl
        declared = {"topic": acl.topic, "group": acl.group}
        assert {kind: op for kind, op in declared.items() if op} == case.needs, name


@pytest.mark.parametrize("api", sorted(APIS.keys() - BEFORE_LOGIN))
def test_nothing_is_answered_before_login(cluster, api):
    with Wire(cluster.bootstrap) as wire:
        wire.send(api, APIS[api].max_version)
        assert wire.is_closed_by_broker()


@pytest.mark.parametrize("api", CASES)
def test_a_request_needs_exactly_its_operations(cluster, owner, target, api):
    needs, request, gets = CASES[api]
    before = everything_about(owner, target)
    for kind, operation in needs.items():
        lacking = holder(cluster, all_but(kind, operation))
        for version, reply in ask(cluster, lacking, api, versions_of(api), request(target)).items():
            assert codes(reply), version
            assert codes(reply) <= DENIED[kind], version
    assert everything_about(owner, target) == before
    least = holder(cluster, {kind: [operation] for kind, operation in needs.items()})
    (reply,) = ask(cluster, least, api, [APIS[api].max_version], request(target)).values()
    assert codes(reply) == {gets} - {Code.NONE}


@pytest.mark.parametrize("api", [api for api, case in CASES.items() if case.needs])
def test_no_rule_reaches_into_another_namespace(cluster, owner, target, api):
    before = everything_about(owner, target)
    replies = ask(cluster, "bank.anything", api, versions_of(api), CASES[api].request(target))
    # Names are unique in a cluster, and any name has a coordinator.
    special = {"CreateTopics": {Code.TOPIC_ALREADY_EXISTS}, "FindCoordinator": set()}
    special["AddOffsetsToTxn"] = {Code.INVALID_PRODUCER_ID_MAPPING}  # It stores no offset yet.
    for version, reply in replies.items():
        if api in special:
            assert codes(reply) == special[api], version
        else:
            assert codes(reply), version
            assert codes(reply) <= DENIED["topic"] | DENIED["group"], version
    assert everything_about(owner, target) == before


@pytest.mark.parametrize("api", LISTINGS)
def test_listings_show_only_what_may_be_described(cluster, target, api):
    needs, request, _ = LISTINGS[api]
    ((kind, operation),) = needs.items()

    def shows(username):
        versions = [1] if api == "ListConfigResources" else versions_of(api)  # v0 has no topics.
        replies = ask(cluster, username, api, versions, request(target)).values()
        return {target.name in repr(reply) for reply in replies}

    assert shows("bank.anything") == shows(holder(cluster, all_but(kind, operation))) == {False}
    assert shows(holder(cluster, {kind: [operation]})) == {True}


def test_a_topic_id_reveals_neither_the_name_nor_that_it_exists(cluster, target):
    def lookup(topic_id):
        wanted = {"topics": [{"name": None, "topic_id": topic_id}]}
        (topic,) = ask(cluster, "bank.anything", "Metadata", [12], wanted)[12].topics
        return topic.error_code, topic.name, topic.partitions

    assert lookup(target.id) == lookup(b"no topic has it!") == (Code.UNKNOWN_TOPIC_ID, None, [])


def test_a_grant_opens_one_operation_and_its_end_hides_the_offsets_too(cluster, target):
    def grant(grants):
        def edit(draft):
            stream = draft.topics[target.name]
            assert topic_id_bytes(stream.id) == target.id
            draft.update_stream(stream, grants=grants)

        cluster.edit(edit)

    grant({"bank": (READ,)})
    with Wire(cluster.bootstrap) as wire:
        log_in(wire, "bank.anything")
        offsets = topics(target.name, committed_offset=1)
        assert codes(wire.call("OffsetCommit", 8, group_id="audit", topics=offsets)) == set()
        assert b"secret" in bytes(wire.fetch(target.name, 0).records)
        assert wire.produce(target.name, BATCH).error_code == Code.TOPIC_AUTHORIZATION_FAILED
        assert wire.call("OffsetFetch", 7, group_id="audit", topics=None).topics
        grant({})
        assert wire.fetch(target.name, 0).error_code == Code.TOPIC_AUTHORIZATION_FAILED
        assert not wire.call("OffsetFetch", 7, group_id="audit", topics=None).topics
