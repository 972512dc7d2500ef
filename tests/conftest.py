import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if "LEAFSPOT_DATA" not in os.environ:
        pytest.skip("LEAFSPOT_DATA names no directory of real datasets")
    return Path(os.environ["LEAFSPOT_DATA"])
