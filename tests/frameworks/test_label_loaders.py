"""Verify the stored VOC and CSV outcomes in the frameworks."""

import json
import sys

import pytest
from support import REPOSITORY_ROOT

pytestmark = pytest.mark.frameworks

sys.path.append(str(REPOSITORY_ROOT / "tools"))
from label_outcome import LOADERS, OUTCOMES_PATH, TENSORFLOW_DETECTORS, collect_outcomes  # noqa: E402


@pytest.mark.parametrize("loader", LOADERS)
def test_stored_outcomes_match_the_loader(loader):
    pytest.importorskip("object_detection" if loader in TENSORFLOW_DETECTORS else loader)
    stored = json.loads(OUTCOMES_PATH.read_text())
    expected = {name: row[loader] for name, row in stored.items() if loader in row}
    assert collect_outcomes(loader) == expected
