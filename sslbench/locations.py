"""Where named datasets and cached files live."""

import os
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

DATA_VARIABLE = "SSLBENCH_DATA"
CACHE_VARIABLE = "SSLBENCH_CACHE"


def data_root() -> Path:
    """The root of the named datasets."""
    return Path(os.environ.get(DATA_VARIABLE) or user_data_path("sslbench")).expanduser()


def cache_root() -> Path:
    """The root of cached features, fingerprints and downloaded weights."""
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("sslbench")).expanduser()
