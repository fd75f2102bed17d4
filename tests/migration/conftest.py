import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def scratch():
    """In memory where that is possible, so that thousands of writes and syncs wait for no disk."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=memory) as folder:
        yield Path(folder).resolve()


@pytest.fixture
def cache(scratch):
    return scratch / "cache"
