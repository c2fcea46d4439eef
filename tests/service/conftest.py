import pytest
from support.nodes import Archive, InlineNode

from nodulenet.service.settings import NodeSettings


@pytest.fixture
def archive():
    with Archive() as running:
        yield running


@pytest.fixture
def node_with(tmp_path, detector, archive):
    """Starts a node in this process, on the test's own folder."""

    def start(releases_held=False, sends_backlog=False, **settings):
        usual = {"output": tmp_path / "out", "send_to": [archive.address], "settle": 0, "min_free_mb": 0}
        return InlineNode(
            NodeSettings(**usual | {"objects": ["sr"]} | settings), detector, releases_held, sends_backlog
        )

    return start
