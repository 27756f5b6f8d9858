import io
from contextlib import suppress

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from sslkd.errors import UserError
from sslkd.io.records import ANY, INTEGERS, MATRIX, POSTERIORS, SparseRows, encode_record
from sslkd.io.specifiers import Location, parse_location, parse_rspecifier, parse_wspecifier
from sslkd.io.streams import ByteReader

matrices = arrays(
    np.float32,
    array_shapes(min_dims=2, max_dims=2),
    elements=st.floats(width=32, allow_nan=False, allow_infinity=False),
)
vectors = arrays(np.int32, st.integers(0, 9))
frames = st.lists(
    st.lists(st.tuples(st.integers(0, 5000), st.floats(2**-10, 1, width=32)), min_size=1, max_size=4),
    min_size=1,
    max_size=6,
)
paths = st.text("ab/._- ,:é[", min_size=1).map(lambda text: f"/{text}x")


def create_sparse_rows(pairs):
    width = max(map(len, pairs))
    table = np.array([frame + [(0, 0)] * (width - len(frame)) for frame in pairs])
    return SparseRows(table[..., 0].astype(np.int32), table[..., 1].astype(np.float32))


records = st.one_of(
    st.tuples(st.just(MATRIX), matrices),
    st.tuples(st.just(INTEGERS), vectors),
    st.tuples(st.just(POSTERIORS), frames.map(create_sparse_rows)),
)


def create_reader(data):
    return ByteReader.from_stream(io.BytesIO(data))


@given(records, st.booleans())
def test_record_round_trips_without_consuming_the_next(record, text):
    record_type, value = record
    reader = create_reader(encode_record(value, text) + b"next ")
    actual = record_type.read(reader)
    np.testing.assert_array_equal(actual.astype(np.float32) if record_type is MATRIX else actual, value)
    assert reader.peek(99).lstrip() == b"next "


@given(records, st.data())
def test_truncated_binary_record_is_rejected(record, data):
    record_type, value = record
    encoded = encode_record(value)
    with suppress(UserError):
        actual = record_type.read(create_reader(encoded[: data.draw(st.integers(0, len(encoded) - 1))]))
        raise AssertionError(actual)


@given(records, st.booleans(), st.data())
def test_corrupt_record_is_read_or_is_a_user_error(record, text, data):
    encoded = bytearray(encode_record(record[1], text))
    for _ in range(data.draw(st.integers(1, 4))):
        encoded[data.draw(st.integers(0, len(encoded) - 1))] = data.draw(st.sampled_from(b"\0\4\xff\x7f[] \nCM2e-"))
    for record_type in (record[0], ANY):
        with suppress(UserError):
            assert isinstance(record_type.read(create_reader(bytes(encoded))), np.ndarray | SparseRows)


@given(
    st.lists(st.sampled_from(["ark", "scp", "t", "p", ",", ":", "|", "-", " ", "[", "]", "7", "²", "x.ark", "\0"])).map(
        "".join
    )
)
def test_any_specifier_is_parsed_or_is_a_user_error(text):
    for parse in (parse_rspecifier, parse_wspecifier, parse_location):
        with suppress(UserError):
            assert isinstance(parse(text), tuple)


@given(paths, st.integers(0, 2**40), st.integers(0, 99), st.integers(0, 99))
def test_paths_round_trip_through_specifiers(path, offset, first, extra):
    assert parse_location(f"{path}:{offset}[{first}:{first + extra}]") == Location(
        path, offset, slice(first, first + extra + 1)
    )
    assert parse_rspecifier(f"scp,p:{path}") == (True, path, True)
    assert parse_wspecifier(f"ark,scp:{path}.ark,{path}.scp") == (f"{path}.ark", f"{path}.scp", False)
