import pytest

from support.pool import Pool


@pytest.fixture(scope="session")
def two_workers():
    pool = Pool(2, "cuda")
    yield pool
    pool.close()
