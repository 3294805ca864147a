import importlib.util

import pytest

from tests.conftest import require


@pytest.fixture(scope="session")
def has_torch():
    return bool(require(importlib.util.find_spec("torch"), "PyTorch is not installed"))


@pytest.fixture(scope="session")
def torch(has_torch):
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def transformers(has_torch):
    require(importlib.util.find_spec("transformers"), "transformers is not installed")
    importlib.import_module("gpukit.transformers")
    return importlib.import_module("transformers")
