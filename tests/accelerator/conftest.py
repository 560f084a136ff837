import sys
from pathlib import Path

import pytest
from simulated import meter as the_meter

sys.path.insert(0, str(Path(__file__).parent.parent))


@pytest.fixture
def meter():
    the_meter.waits.clear()
    yield the_meter
    the_meter.has_float64, the_meter.lost = True, False
