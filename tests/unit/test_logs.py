import pytest

from hpckit.runs.logs import LogReader


@pytest.mark.parametrize("ending", [b"", b"\n"])
@pytest.mark.parametrize("count", [0, 1, 2, 15_000, 29_999, 30_000, 40_000])
def test_the_last_lines(tmp_path, count, ending):
    content = b"\n".join(b"%d \xff" % number for number in range(30_000)) + ending
    (tmp_path / "log").write_bytes(content)
    expected = content.splitlines(keepends=True)[-count:] if count else []
    assert b"".join(LogReader(tmp_path / "log", count).new_bytes()) == b"".join(expected)


def test_each_byte_comes_once(tmp_path):
    log = tmp_path / "log"
    reader = LogReader(log)
    assert list(reader.new_bytes()) == []
    log.write_bytes(b"a")
    assert list(reader.new_bytes()) == [b"a"]
    log.write_bytes(b"ab")
    assert list(reader.new_bytes()) == [b"b"]
