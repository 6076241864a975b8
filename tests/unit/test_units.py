from contextlib import suppress

import pytest
from hypothesis import given, strategies

from hpckit.script.directives import slurm_memory, slurm_time
from hpckit.slurm.gres import count_gpus
from hpckit.spec.problems import BadValue
from hpckit.spec.units import parse_count, parse_duration, parse_gpus, parse_memory

HOUR, DAY = 3600, 86400


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "45": 45 * 60,
        "20:00": 20 * 60,
        "10:00:00": 10 * HOUR,
        "48:00:00": 2 * DAY,
        "2-6": 2 * DAY + 6 * HOUR,
        "2-06:30": 2 * DAY + 6 * HOUR + 1800,
        "3-00:00:01": 3 * DAY + 1,
        "90m": 5400,
        "1h30m": 5400,
        "1.5H": 5400,
        "1.1h": 3960,
        "1d 12h": 36 * HOUR,
        "2 hours": 2 * HOUR,
        "0": 0,
        "UNLIMITED": 0,
    }.items(),
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("text", "megabytes"),
    {"64G": 65536, "64GB": 65536, "64g": 65536, "64 GiB": 65536, "1.5T": 1572864, "2000": 2000, "0": 0}.items(),
)
def test_memory(text, megabytes):
    assert parse_memory(text) == megabytes


@pytest.mark.parametrize(
    ("text", "request_"),
    {
        "2": (2, None),
        "0": (0, None),
        "0.125": (1, None),
        "a800:2": (2, "a800"),
        "a800": (1, "a800"),
        "gpu:2": (2, None),
        "gpu:h100_3g.40gb:1": (1, "h100_3g.40gb"),
        "1g.10gb": (1, "1g.10gb"),
        "4090:2": (2, "4090"),
    }.items(),
)
def test_gpus(text, request_):
    assert parse_gpus(text)[:2] == request_


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_duration, text) for text in ("", "-5", "1.5", "1h30", "1:2:3:4", "2 weeks", "1e3", "9" * 5000)),
        *((parse_memory, text) for text in ("", "64", "lots", "-1G", "1,5G", "64GG")),
        *((parse_gpus, text) for text in ("", "-1", "1.5", "4090", "two", "true", "a800:", "0,1", "2xa100")),
        *((parse_count, text) for text in ("", "0", "-1", "1.5", "four", "²")),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_what_is_doubtful_is_refused(parse, text):
    with pytest.raises(BadValue):
        parse(text)


@given(strategies.integers(0, 10**8))
def test_what_is_written_for_slurm_reads_back_the_same(number):
    assert parse_duration(slurm_time(number)) == number
    assert parse_memory(slurm_memory(number)) == number


@given(*[strategies.integers(0, 59)] * 3, strategies.integers(1, 99), strategies.sampled_from(["", " "]))
def test_all_spellings_of_a_duration_agree(hours, minutes, seconds, days, gap):
    spellings = [f"{days}d{gap}{hours}h{gap}{minutes}m{gap}{seconds}s", f"{days}-{hours}:{minutes:02}:{seconds:02}"]
    spellings.append(f"{days * 24 + hours}:{minutes}:{seconds}")
    assert set(map(parse_duration, spellings)) == {days * DAY + hours * HOUR + minutes * 60 + seconds}


@given(strategies.integers(1, 4000), strategies.sampled_from(["G", "g", "GB", " GiB", "gb"]))
def test_all_spellings_of_a_size_agree(gigabytes, unit):
    assert parse_memory(f"{gigabytes}{unit}") == parse_memory(f"{gigabytes * 1024}M") == gigabytes * 1024


@given(strategies.text("0123456789.:-/ dhmsGMTbe+gpu²٣", max_size=12))
def test_any_text_is_read_or_refused(text):
    for parse in (parse_count, parse_duration, parse_gpus, parse_memory):
        with suppress(BadValue):
            value = parse(text)
            assert (value[0] if parse is parse_gpus else value) >= 0


@given(
    strategies.dictionaries(
        strategies.sampled_from(["a100", "h100_3g.40gb", "4090", "1g.10gb"]), strategies.integers(1, 16)
    ),
    strategies.sampled_from(["", "(S:0-1)", "(S:0,2-3)", "(IDX:0,2-3)"]),
    strategies.lists(strategies.sampled_from(["shard:a100:400", "mps:200", "tmp:no_consume:10G", "gpumem:40G"])),
    strategies.randoms(),
)
def test_gpus_are_found_in_any_gres(gpus, detail, others, random):
    entries = [*(f"gpu:{kind}:{count}{detail}" for kind, count in gpus.items()), *others]
    random.shuffle(entries)
    assert count_gpus(",".join(entries)) == gpus
