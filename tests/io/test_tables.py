"""Reading and writing Kaldi tables, with Kaldi's binaries as the reference."""

import multiprocessing
import pickle
import resource
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from sslkd.errors import UserError
from sslkd.io.records import INTEGERS, MATRIX, POSTERIORS, SparseRows
from sslkd.io.tables import Table
from sslkd.io.writer import open_table_writer
from tests.support import SSLKD, read_table, write_table

RNG = np.random.default_rng(0)
FEATS = {key: RNG.normal(size=(rows, 5)).astype(np.float32) for key, rows in (("a", 12), ("b", 1), ("c", 30))}


@pytest.fixture(autouse=True)
def feats(cli):
    return write_table("x", FEATS)


def assert_tables_close(actual, expected=FEATS, **tolerance):
    assert list(actual) == list(expected)
    for key in expected:
        assert actual[key].shape == expected[key].shape
        np.testing.assert_allclose(actual[key], expected[key], **tolerance)


def test_mixed_matrix_types_in_one_archive(kaldi):
    for name, method in (("cm", 2), ("cm2", 3), ("cm3", 5)):
        kaldi(f"sed 's/^/{name}/' x.scp | copy-feats --compress --compression-method={method} scp:- ark:{name}.ark")
    kaldi("sed 's/^/text/' x.scp | copy-feats scp:- ark,t:text.ark")
    write_table("double", {"d": FEATS["a"].astype(np.float64)})
    kaldi("cat x.ark cm.ark text.ark cm2.ark double.ark cm3.ark >all.ark; copy-feats ark:all.ark ark:expected.ark")
    assert all(magic in Path("all.ark").read_bytes() for magic in (b"BFM ", b"BDM ", b"BCM ", b"BCM2 ", b"BCM3 "))
    assert_tables_close(read_table("ark:all.ark"), read_table("ark:expected.ark"), atol=1e-5)


@pytest.mark.parametrize("output_arguments", ["ark:y.ark", "ark,t:y.ark", "--compress ark:y.ark"])
def test_kaldi_reads_written_archives(cli, kaldi, feats, output_arguments):
    cli("copy-feats", feats, *output_arguments.split())
    kaldi("copy-feats ark:y.ark ark:z.ark")
    assert_tables_close(read_table("ark:z.ark"), atol=0.04 if "compress" in output_arguments else 0)


def test_text_archive_with_crlf_and_a_bom(cli, feats):
    cli("copy-feats", feats, "ark,t:y.txt")
    Path("y.txt").write_bytes(b"\xef\xbb\xbf" + Path("y.txt").read_bytes().replace(b"\n", b"\r\n"))
    assert_tables_close(read_table("ark:y.txt"))


class _Payload:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize("record", [b"PKL" + pickle.dumps(_Payload()), b"NPY\1\0", b"AUDIO\1\0"])
def test_records_that_could_run_code_are_refused(cli, record):
    Path("bad.ark").write_bytes(b"k " + record)
    Path("bad.scp").write_text("k bad.ark:2\n")
    for table in ("ark:bad.ark", "scp:bad.scp"):
        assert "refusing" in cli.expect_error("copy-feats", table, "ark:out.ark")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    "command", ["cat x.ark; exit 3", "(cat x.ark; exit 3) | cat", "head -c 40 x.ark; exit 3", "exit 3"]
)
def test_failed_input_command(cli, command):
    message = cli.expect_error("copy-feats", f"ark:{command} |", "ark:out.ark")
    assert command in message and "status 3" in message
    assert not Path("out.ark").exists()


def test_commands_as_scp_entries_and_as_the_scp_source(cli):
    Path("p.scp").write_text("a tail -c +3 x.ark | head -c 255 |\n")
    assert_tables_close(read_table("scp:p.scp"), {"a": FEATS["a"]})
    assert_tables_close(read_table("scp:cat x.scp |"))
    Path("p.scp").write_text("a tail -c +3 x.ark; exit 4 |\n")
    assert "status 4" in cli.expect_error("copy-feats", "scp:p.scp", "ark:out.ark")
    assert "status 5" in cli.expect_error("copy-feats", "scp:cat x.scp; exit 5 |", "ark:out.ark")


def test_archive_truncated_inside_a_record(cli, feats):
    offset = Table(feats, MATRIX).locations["c"].offset
    Path("x.ark").write_bytes(Path("x.ark").read_bytes()[:-7])
    for table in ("ark:x.ark", feats):
        message = cli.expect_error("copy-feats", table, "ark:out.ark")
        assert "x.ark" in message and "'c'" in message and str(offset) in message and "truncated" in message


def test_vector_truncated_inside_a_record():
    write_table("v", {"k": np.arange(9, dtype=np.int32)})
    Path("v.ark").write_bytes(Path("v.ark").read_bytes()[:-5])
    with pytest.raises(UserError, match=r"v\.ark.*'k'.*offset 2.*truncated"):
        read_table("ark:v.ark", INTEGERS)


def test_archive_truncated_between_records_names_the_missing_keys(cli, feats):
    Path("x.ark").write_bytes(Path("x.ark").read_bytes()[: Table(feats, MATRIX).locations["b"].offset - 2])
    assert "without b, c" in cli.expect_error("copy-feats", feats, "ark:out.ark")


@pytest.mark.parametrize(
    "text", ["u [ 3 0.75 1 0.25 ] [ 2 1 ] [ ] [ 0 0.5 1 0.25 4 0.25 ] \n", "u [ 3 1 ] [ 2 1 ] \n", "u [ 7 1 ] \n"]
)
def test_posteriors_round_trip_through_kaldi(kaldi, text):
    Path("p.txt").write_text(text + text.replace("u", "v"))
    kaldi("copy-post ark:p.txt ark,scp:p.ark,p.scp")
    for source in ("scp:p.scp", "ark:p.ark", "ark:p.txt"):
        for wspecifier in ("ark:q.ark", "ark,t:q.ark"):
            with open_table_writer(wspecifier) as write:
                for key, rows in Table(source, POSTERIORS):
                    assert isinstance(rows, SparseRows)
                    write(key, rows)
            assert kaldi("copy-post ark:q.ark ark,t:-") == Path("p.txt").read_text()


def test_type_error_reports_actual_and_expected_types(cli, feats):
    integers = write_table("i", {"k": np.arange(3, dtype=np.int32)})
    assert "'integer vector' where 'matrix'" in cli.expect_error("copy-feats", integers, "ark:out.ark")
    assert "'vector' where 'matrix'" in cli.expect_error(
        "copy-feats", write_table("v", {"k": np.ones(3)}), "ark:out.ark"
    )
    posteriors = write_table("p", {"k": SparseRows(np.ones((2, 1), np.int32), np.ones((2, 1), np.float32))})
    for table, record_type, message in (
        (feats, INTEGERS, "'matrix' where 'integer vector'"),
        (posteriors, INTEGERS, "'Posterior' where 'integer vector'"),
        (integers, POSTERIORS, "'integer vector' where 'matrix or Posterior'"),
    ):
        with pytest.raises(UserError, match=message):
            read_table(table, record_type)


def test_text_alignments():
    Path("a.txt").write_bytes(b"a\t1\t2 -1\r\n\r\n\nb  [ 3 4 ]\n  c\nd 5")
    actual = {key: labels.tolist() for key, labels in Table("ark:a.txt", INTEGERS)}
    assert actual == {"a": [1, 2, -1], "b": [3, 4], "c": [], "d": [5]}


@pytest.mark.parametrize("ranges", ["[3:5]", "[0:9,1:3]", "[:,4:4]", "[11:11,:]", "[10:13]"])
def test_ranges_match_kaldi(kaldi, ranges):
    Path("r.scp").write_text(f"a x.ark:2{ranges}\n")
    kaldi("copy-feats scp:r.scp ark:r.ark")
    assert_tables_close(read_table("scp:r.scp"), read_table("ark:r.ark"))


@pytest.mark.parametrize(
    "ranges", ["[5:3]", "[0:15]", "[12:13]", "[0:3,2:5]", "[-1:3]", "[a:b]", "[]", "[1:2,1:2,1:2]"]
)
def test_invalid_ranges_are_rejected(cli, ranges):
    Path("r.scp").write_text(f"a x.ark:2{ranges}\n")
    assert "range" in cli.expect_error("copy-feats", "scp:r.scp", "ark:out.ark")


@pytest.mark.parametrize(
    "table", ["ark,s,cs:x.ark", "ark,t:x.ark", "ark,bg:x.ark", "o,scp:x.scp", "ark:gunzip -c x.*.gz|"]
)
def test_specifier_options(table):
    subprocess.run("gzip <x.ark >x.1.gz", shell=True, check=True)
    assert_tables_close(read_table(table))
    assert_tables_close({key: Table(table, MATRIX)[key] for key in FEATS})


def test_standard_streams():
    result = subprocess.run(
        [*SSLKD, "copy-feats", "ark:-", "ark:-"], input=Path("x.ark").read_bytes(), capture_output=True
    )
    assert result.stdout == Path("x.ark").read_bytes()


def test_permissive_scp_skips_and_counts(cli):
    first, *rest = Path("x.scp").read_text().splitlines()
    Path("p.scp").write_text("\n".join([first, "missing missing.ark:3", "misaligned x.ark:9", *rest]))
    assert "skipped 2 of 5" in cli("copy-feats", "scp,p:p.scp", "ark:out.ark").err
    assert_tables_close(read_table("ark:out.ark"))


def test_scp_with_bom_crlf_tabs_and_spaces_in_paths():
    Path("x.ark").rename("my feats.ark")
    text = Path("x.scp").read_text().replace(" x.ark", "\tmy feats.ark").replace("\n", " \r\n\r\n")
    Path("x.scp").write_text(text, "utf-8-sig")
    assert_tables_close(read_table("scp:x.scp"))


@pytest.mark.parametrize("table", ["ark:cat x.ark x.ark |", "scp:cat x.scp x.scp |"])
def test_duplicate_keys(cli, table):
    assert "duplicate key 'a'" in cli.expect_error("copy-feats", table, "ark:out.ark")


def _read_repeatedly(table, results):
    results.put(all(np.array_equal(table[key], FEATS[key]) for key in "abc" * 300))


def test_forked_workers_share_a_table(feats):
    table, context = Table(feats, MATRIX), multiprocessing.get_context("fork")
    table["a"]
    results = context.SimpleQueue()
    workers = [context.Process(target=_read_repeatedly, args=(table, results)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0] * 3 and all(results.get() for _ in workers)


def _run_with_resource_limit(limit, size, *arguments):
    def set_limit():
        resource.setrlimit(limit, (size, size))

    result = subprocess.run([*SSLKD, *arguments], capture_output=True, text=True, preexec_fn=set_limit)
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1, result.stderr
    return result.stderr


def test_full_disk_preserves_the_previous_output():
    write_table("big", {"k": np.zeros((999, 99), np.float32)})
    assert "x.ark" in _run_with_resource_limit(
        resource.RLIMIT_FSIZE, 4096, "copy-feats", "scp:big.scp", "ark,scp:x.ark,x.scp"
    )
    assert_tables_close(read_table("scp:x.scp"))
    assert not list(Path().glob(".*.tmp"))


@pytest.mark.parametrize("command", ["cat >/dev/null; exit 3", "exit 3", "(cat; exit 3) | cat >/dev/null"])
def test_failed_output_command(cli, feats, command):
    assert "status 3" in cli.expect_error("copy-feats", feats, f"ark:| {command}")


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (b"FM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1), "limits"),
        (b"FM " + struct.pack("<bibi", 4, -1, 4, 3), "limits"),
        (b"CM " + struct.pack("<ffii", 0, 1, 2**30, 2**30), "limits"),
        (b"DM " + struct.pack("<bibi", 4, 9_000_000, 4, 100), "truncated"),
        (struct.pack("<bi", 4, 2**31 - 1), "limits"),
    ],
)
def test_huge_headers_are_refused_under_a_memory_limit(header, message):
    Path("huge.ark").write_bytes(b"k \0B" + header + bytes(64))
    assert message in _run_with_resource_limit(resource.RLIMIT_AS, 1 << 30, "copy-feats", "ark:huge.ark", "ark:out.ark")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_values_are_rejected(cli, value):
    table = write_table("n", {"k": np.array([[0, 1], [value, 2]], np.float32)})
    assert (
        "'k'" in (message := cli.expect_error("copy-feats", table, "ark:out.ark")) and "NaN or Inf in row 1" in message
    )


@pytest.mark.parametrize("table_type", ["ark", "scp"])
def test_empty_table_is_rejected(cli, table_type):
    Path("empty").write_text("\n")
    assert "empty" in cli.expect_error("copy-feats", f"{table_type}:empty", "ark:out.ark")


def test_description_is_invalidated_when_the_archive_changes(feats):
    assert Table(write_table("d", FEATS, {"note": 1}), MATRIX).description == {"note": 1}
    Path("d.ark").write_bytes(Path("d.ark").read_bytes() + b"\n")
    assert Table("ark:d.ark", MATRIX).description == {}
    assert Table(write_table("d", FEATS), MATRIX).description == {}
