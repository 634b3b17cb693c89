"""Listings, events and the answers to writes reach the cache in any order."""

import pytest

from lakestream_operator.controller.cache import ResourceCache
from tests.support.manifests import HOME, user


def stored(uid, version):
    return user(namespace=HOME) | {
        "metadata": {"name": "app", "namespace": HOME, "uid": uid}
        | {"generation": 1, "resourceVersion": str(version)}
    }


def held(resources):
    return [(entry.resource.metadata.uid, entry.version) for entry in resources]


@pytest.fixture
def resources():
    return ResourceCache(lambda key: None)


@pytest.mark.parametrize("scope", [None, HOME])
def test_an_event_of_a_dead_watch_does_not_bring_back_what_a_listing_lacks(resources, scope):
    resources.listed("StreamUser", scope, [stored("a", 5)], "5")
    resources.listed("StreamUser", scope, [], "9")
    resources.changed(stored("a", 6))
    assert held(resources) == []
    resources.changed(stored("b", 10))
    assert held(resources) == [("b", "10")]


def test_a_late_event_does_not_bring_back_the_predecessor_of_a_deleted_resource(resources):
    resources.listed("StreamUser", None, [stored("a", 5)], "5")
    resources.changed(stored("b", 8))
    resources.changed(stored("b", 9), deleted=True)
    resources.changed(stored("a", 6))
    assert held(resources) == []


def test_a_late_deletion_spares_the_successor(resources):
    resources.changed(stored("b", 8))
    resources.changed(stored("a", 7), deleted=True)
    assert held(resources) == [("b", "8")]


def test_a_listing_is_believed_after_versions_went_back(resources):
    resources.listed("StreamUser", None, [stored("a", 500)], "500")
    resources.changed(stored("a", 600), deleted=True)
    resources.listed("StreamUser", None, [], "20")
    resources.changed(stored("b", 21))
    assert held(resources) == [("b", "21")]
