"""ELAN files: times, references, media links, and the preservation of a user's content."""

from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sslkd.data.elan import ElanDocument
from sslkd.errors import UserError

AUDIO = Path("my talk.wav")
EAF = """<?xml version="1.0" encoding="UTF-8"?>
<!-- archived copy -->
<ANNOTATION_DOCUMENT AUTHOR="" DATE="2020-01-01T00:00:00Z" VERSION="2.8">
<LICENSE>CC0</LICENSE>
<HEADER TIME_UNITS="milliseconds">
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/video.mp4" MIME_TYPE="video/mp4" TIME_ORIGIN="7000"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/other.wav" MIME_TYPE="audio/x-wav"/>
<MEDIA_DESCRIPTOR MEDIA_URL="file:///C:/My%20Talk.WAV" MIME_TYPE="audio/x-wav" TIME_ORIGIN="1000"/>
<PROPERTY NAME="lastUsedAnnotationId">2</PROPERTY></HEADER>
<TIME_ORDER><TIME_SLOT TIME_SLOT_ID="ts1" TIME_VALUE="0"/><TIME_SLOT TIME_SLOT_ID="x" TIME_VALUE="500"/>
<TIME_SLOT TIME_SLOT_ID="ts3"/></TIME_ORDER>
<TIER TIER_ID="segments" PARTICIPANT="Ana" LINGUISTIC_TYPE_REF="sslkd"><!-- checked -->
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a1" TIME_SLOT_REF1="ts1" TIME_SLOT_REF2="x" CVE_REF="c">
<ANNOTATION_VALUE>a</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>
<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a2" TIME_SLOT_REF1="x" TIME_SLOT_REF2="ts3">
<ANNOTATION_VALUE>b</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION></TIER>
<TIER TIER_ID="ipa" PARENT_REF="segments" LINGUISTIC_TYPE_REF="association">
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="a3" ANNOTATION_REF="a1">
<ANNOTATION_VALUE>&#643;</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>
<TIER TIER_ID="parts" PARENT_REF="ipa" LINGUISTIC_TYPE_REF="subdivision">
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="a4" ANNOTATION_REF="a3">
<ANNOTATION_VALUE>s</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION>
<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="a5" ANNOTATION_REF="a3" PREVIOUS_ANNOTATION="a4">
<ANNOTATION_VALUE>h</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>
<LINGUISTIC_TYPE LINGUISTIC_TYPE_ID="sslkd"/><LOCALE LANGUAGE_CODE="en"/>
</ANNOTATION_DOCUMENT>"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("elan") / "a.eaf"


def parse_document(path, text=EAF, encoding="UTF-8"):
    path.write_text(text.replace("UTF-8", encoding), encoding)
    return ElanDocument.read(path)


def read_entries(document, tier_index):
    tier, unaligned_count = document.read_tier(tier_index, AUDIO)
    return tier.entries, unaligned_count


@pytest.mark.parametrize("encoding", ["UTF-8", "UTF-16", "ISO-8859-1"])
def test_times_follow_references_and_the_time_origin(path, encoding):
    document = parse_document(path, encoding=encoding)
    assert [read_entries(document, index) for index in range(3)] == [
        ([(1, 1.5, "a")], 1),
        ([(1, 1.5, "ʃ")], 0),
        ([], 2),
    ]
    assert document.participants == ["Ana"] * 3


def test_time_origin_is_that_of_the_matching_link(path):
    document = parse_document(path)
    assert [document.get_time_origin(Path(name)) for name in ("other.wav", "video.wav", "my talk.flac")] == [0, 7, 1]
    with pytest.raises(UserError, match="TIME_ORIGIN"):
        document.get_time_origin(Path("renamed.wav"))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('ANNOTATION_REF="a1"', 'ANNOTATION_REF="a9"', "'a9', which does not exist"),
        ('ANNOTATION_REF="a1"', 'ANNOTATION_REF="a3"', "cycle"),
        ('TIME_SLOT_REF2="x"', 'TIME_SLOT_REF2="y"', "'y', which does not exist"),
        ('"500"', '"0,5"', "TIME_VALUE is '0,5'"),
        ("milliseconds", "PAL-frames", "TIME_UNITS"),
        ("</ANNOTATION_DOCUMENT>", "", "not well-formed"),
    ],
)
def test_invalid_document_names_the_cause(path, old, new, expected):
    with pytest.raises(UserError, match=expected):
        read_entries(parse_document(path, EAF.replace(old, new)), 1)


def test_external_entity_is_not_loaded(path):
    (other_path := path.with_name("other.txt")).write_text("content")
    doctype = f'<!DOCTYPE ANNOTATION_DOCUMENT [<!ENTITY e SYSTEM "{other_path.as_uri()}">]>'
    with pytest.raises(UserError, match="not well-formed"):
        parse_document(path, EAF.replace("<!-- archived copy -->", doctype).replace("&#643;", "&e;"))


def test_added_tier_leaves_all_other_content_unchanged(path):
    document = parse_document(path)
    document.add_tiers({"ipa": [(0, 0.5, "before"), (0.5, 1.25, "a"), (2, 3, "b")]}, AUDIO)
    document.write(path)
    assert read_entries(ElanDocument.read(path), 3) == ([(1, 1.25, "a"), (2, 3, "b")], 0)
    assert "<!-- archived copy -->" in path.read_text() and "<!-- checked -->" in path.read_text()
    root = ElementTree.parse(path).getroot()
    assert [child.tag for child in root][2:] == ["TIME_ORDER", *["TIER"] * 4, *["LINGUISTIC_TYPE"] * 2, "LOCALE"]
    for key in ("ANNOTATION_ID", "TIME_SLOT_ID", "TIER_ID", "LINGUISTIC_TYPE_ID"):
        ids = [element.get(key) for element in root.iterfind(f".//*[@{key}]")]
        assert len(ids) == len(set(ids))
    assert root.find("HEADER/PROPERTY").text == "7"
    root.find("HEADER/PROPERTY").text = "2"
    del root[8], root[6], root[2][3:]
    assert ElementTree.canonicalize(ElementTree.tostring(root), strip_text=True) == ElementTree.canonicalize(
        EAF, strip_text=True
    )


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1000, 10**8), st.integers(1, 999), st.text("<>&\"'ʃ]\n", min_size=1)), max_size=4)
)
def test_written_tiers_round_trip(path, rows):
    entries = [(start / 1000, (start + duration) / 1000, f"a{text}") for start, duration, text in rows]
    for document in parse_document(path), ElanDocument.create(AUDIO, path.parent):
        document.add_tiers({"<new>": entries}, AUDIO)
        document.write(path)
        document = ElanDocument.read(path)
        assert document.tier_names[-1] == "<new>" and read_entries(document, -1) == (entries, 0)
