import pytest

from lakestream_operator.kube.client import Credentials, KubeError


@pytest.mark.parametrize(
    "content",
    [b"token: MARKER: [", b"MARKER", b"- MARKER", b"\xffMARKER", b"contexts: 7", b"", None],
)
def test_a_file_that_is_no_kubeconfig_is_refused_without_being_quoted(tmp_path, content):
    path = tmp_path / "config"
    path.mkdir() if content is None else path.write_bytes(content)
    with pytest.raises(KubeError, match=r"config|credentials") as caught:
        Credentials(str(path))
    assert "MARKER" not in str(caught.value)
