import os
import uuid

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import HealthCheck, settings

from tests.models import layered, save
from tests.servers import s3_server

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def source(tmp_path):
    """A model of about 1.5 MB, with outliers, in external data."""
    return save(layered(), tmp_path / "source" / "model.onnx")


@pytest.fixture(scope="session")
def s3():
    import fsspec

    with s3_server() as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def bucket(s3, source):
    s3.mkdir(name := uuid.uuid4().hex)
    s3.put(f"{source.parent}/", f"{name}/in", recursive=True)
    return f"s3://{name}"
