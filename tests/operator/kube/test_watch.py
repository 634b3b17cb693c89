import runpy

import kopf
import pytest

from lakestream_operator.kube import watch


def test_a_kopf_that_lacks_a_setting_is_refused_at_import(monkeypatch):
    settings = kopf.OperatorSettings()
    settings.queueing = object()
    monkeypatch.setattr(kopf, "OperatorSettings", lambda: settings)
    with pytest.raises(ImportError, match=r"kopf is not supported .*idle_timeout"):
        runpy.run_path(watch.__file__)
