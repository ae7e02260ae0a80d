from pathlib import Path

import pytest

from sslbench import Settings, UsageError
from sslbench.runtime.settings import merge, parse_overrides, read_yaml, validate


class Inner(Settings):
    rate: float = 1.0
    sizes: tuple[int, ...] = ()


class Outer(Settings):
    inner: Inner = Inner()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_from_any_editor_read_alike(encoding, newline):
    lines = ["inner:", "  rate: 1e-3", "inner.sizes: 10, 20", ""]
    Path("a.yaml").write_bytes(newline.join(lines).encode(encoding))
    assert validate(Outer, merge(read_yaml(Path("a.yaml")))).inner == Inner(
        rate=0.001, sizes=(10, 20)
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"inner.rate: 1\ninner.rate: 2\n", "line 2.*given twice"),
        (b"inner:\n\trate: 1\n", "line 2: not valid YAML"),
        ("inner:\xa0\n  rate: 1\n".encode(), "no-break spaces"),
        (b"inner.rate: 0,5\n", "Bad value '0,5' for 'inner.rate'"),
        (b"Inner.Rate: 1\n", "Did you mean 'inner.rate'"),
        (b"# caf\xe9\ninner.rate: 1\n", "not UTF-8"),
        (b"inner: !!python/name:os.getcwd\n", "not valid YAML"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(content, message):
    Path("a.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        validate(Outer, merge(read_yaml(Path("a.yaml"))))


def test_later_overrides_win_in_either_form():
    words = ["inner.rate=2", "inner.sizes=[3]", "inner.rate=5e-1"]
    expected = {"inner": {"rate": 0.5, "sizes": [3]}}
    assert parse_overrides(words) == parse_overrides({"inner.rate": 0.5, "inner.sizes": [3]})
    assert parse_overrides(words) == expected
