import pytest
from support import x64


@pytest.fixture
def double_precision():
    with x64():
        yield
