import errno
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import ck_mlir as ck
from ck_mlir import cache, settings
from ck_mlir.errors import Error

pytestmark = pytest.mark.filterwarnings("error")

FIELDS = {"code": b"\x00\xff" * 500, "text": "s_endpgm", "absent": None}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CK_MLIR_CACHE_BYTES", raising=False)


def files():
    return sorted(cache.directory().iterdir())


def start(script):
    return subprocess.Popen([sys.executable, "-W", "error", "-c", textwrap.dedent(script)])


def test_returns_what_was_stored():
    assert cache.load("a") is None
    cache.store("a", FIELDS)
    assert cache.load("a") == FIELDS
    assert cache.load("b") is None


def test_key_keeps_its_inputs_apart():
    assert cache.key_of("ab", "c") == cache.key_of("ab", "c") != cache.key_of("a", "bc")


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry[:500] + b"?" + entry[501:],
        lambda entry: entry.replace(cache.FORMAT, b"ck_mlir cache 0\n"),
    ],
    ids=["empty", "truncated", "one byte", "other format"],
)
def test_damaged_entry_is_a_miss_until_replaced(damage):
    cache.store("a", FIELDS)
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(cache.CacheWarning, match="damaged"):
        assert cache.load("a") is None
    cache.store("a", FIELDS)
    assert cache.load("a") == FIELDS


def test_entry_is_private():
    cache.store("a", FIELDS)
    assert [path.stat().st_mode & 0o777 for path in (cache.directory(), *files())] == [0o700, 0o600]


def test_folder_that_others_can_write_is_not_trusted():
    cache.store("a", FIELDS)
    cache.directory().chmod(0o777)
    with pytest.warns(cache.CacheWarning, match="other users"):
        assert cache.load("a") is None


def test_folder_of_another_user_is_not_trusted(monkeypatch):
    cache.store("a", FIELDS)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(cache.CacheWarning, match="another user"):
        assert cache.load("a") is None


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_disk_that_takes_no_writes_warns_and_still_serves(code, monkeypatch):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    cache.store("a", FIELDS)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    with pytest.warns(cache.CacheWarning, match=os.strerror(code)):
        cache.store("b", FIELDS)
    assert cache.load("a") == FIELDS
    assert len(files()) == 1


def test_file_in_place_of_the_folder_warns():
    settings.cache_dir().write_text("")
    assert cache.load("a") is None
    with pytest.warns(cache.CacheWarning, match="CK_MLIR_CACHE_DIR"):
        cache.store("a", FIELDS)


def test_evicts_the_least_recently_used(monkeypatch):
    for key in "abc":
        cache.store(key, FIELDS)
    for age, path in enumerate(files()):
        os.utime(path, (age, age))
    monkeypatch.setenv("CK_MLIR_CACHE_BYTES", str(sum(path.stat().st_size for path in files())))
    cache.load("a")
    cache.store("d", FIELDS)
    assert [key for key in "abcd" if cache.load(key)] == ["a", "c", "d"]


def test_small_entries_pass_the_limit_by_at_most_a_hundredth(monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_BYTES", "300000")
    cache.store("large", {"code": bytes(299_000)})
    sizes = []
    for key in "abcdef":
        cache.store(key, FIELDS)
        sizes.append(sum(path.stat().st_size for path in files()))
    assert 300_000 < max(sizes) <= 303_000 and sizes[-1] < 10_000


def test_entry_above_the_limit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_BYTES", "2000")
    cache.store("a", FIELDS)
    cache.store("b", {"code": bytes(2000)})
    assert [key for key in "ab" if cache.load(key)] == ["a"]


def test_clear_spares_other_files():
    ck.clear_cache()
    cache.store("a", FIELDS)
    (cache.directory() / "notes.txt").touch()
    ck.clear_cache()
    assert [path.name for path in files()] == ["notes.txt"]


def test_writer_killed_halfway_leaves_the_old_entry():
    cache.store("a", FIELDS)
    writer = start("""
        import resource, signal
        from ck_mlir import cache
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
        cache.store("a", {"code": bytes(100_000)})
    """)
    assert writer.wait() == -signal.SIGXFSZ
    assert cache.load("a") == FIELDS

    (partial,) = cache.directory().glob("*.partial")
    cache.store("b", FIELDS)
    assert partial.exists()  # for all that a process knows, its writer is still at work
    os.utime(partial, (0, 0))
    assert start("from ck_mlir import cache; cache.store('b', {})").wait() == 0
    assert not partial.exists()


def test_eight_processes_write_read_and_evict_at_once(monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_BYTES", "250000")
    parent = start("""
        import multiprocessing
        from ck_mlir import cache

        def churn(worker):
            for step in range(60):
                key = "abc"[step % 3]
                cache.store(key, {"code": key * 100_000})
                assert cache.load(key) in (None, {"code": key * 100_000})

        with multiprocessing.get_context("fork").Pool(8) as pool:
            pool.map(churn, range(8), chunksize=1)
    """)
    assert parent.wait() == 0
    assert 1 <= len(files()) <= 2


@pytest.mark.parametrize("value", ["1GB", "-1", "1.5"])
def test_bad_size_limit_is_refused(value, monkeypatch):
    monkeypatch.setenv("CK_MLIR_CACHE_BYTES", value)
    with pytest.raises(Error, match=f"CK_MLIR_CACHE_BYTES={value} "):
        cache.store("a", FIELDS)
