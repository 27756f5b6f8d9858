"""ELAN's annotation format (EAF 2.x and 3.0), edited as an XML tree so that all other content is preserved."""

import math
import mimetypes
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from sslkd.data.tiers import Entry, Tier, find_unused_name, fold_name
from sslkd.errors import UserError, prefix_errors
from sslkd.io.atomic import open_atomic_file

_Element = etree._Element
_SCHEMA_ATTRIBUTE = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"
_LINGUISTIC_TYPE = "sslkd"


class MediaLink(NamedTuple):
    """A MEDIA_DESCRIPTOR: the paths that it gives for one file, and the file's time in seconds at annotation time 0."""

    paths: list[PurePosixPath]
    time_origin: float
    is_audio: bool


class ElanDocument:
    """An EAF file. Times in its interface are seconds of a given recording: TIME_ORIGIN is applied."""

    def __init__(self, root: _Element) -> None:
        self._root = root

    @classmethod
    def read(cls, path: Path) -> "ElanDocument":
        """Parse an EAF file, without loading any entity or DTD that it refers to."""
        parser = etree.XMLParser(resolve_entities="internal", no_network=True, strip_cdata=False)
        with prefix_errors(path):
            try:
                root = etree.fromstring(path.read_bytes(), parser)
            except etree.XMLSyntaxError as error:
                raise UserError(f"is not well-formed XML ({error.msg}); save it again from ELAN") from None
            if root.tag != "ANNOTATION_DOCUMENT":
                raise UserError(f"the root element is <{root.tag!s}>, not <ANNOTATION_DOCUMENT>; save it from ELAN")
            for header in root.iterfind("HEADER"):
                if (units := header.get("TIME_UNITS") or "milliseconds").lower() != "milliseconds":
                    raise UserError(f"TIME_UNITS is '{units}'; convert its times to milliseconds")
        return cls(root)

    @classmethod
    def create(cls, audio_path: Path, directory: Path) -> "ElanDocument":
        """Create a document without tiers for `audio_path`, to be written into `directory`."""
        date = datetime.now(UTC).isoformat(timespec="seconds")
        root = etree.Element("ANNOTATION_DOCUMENT", AUTHOR="", DATE=date, FORMAT="3.0", VERSION="3.0")
        root.set(_SCHEMA_ATTRIBUTE, "http://www.mpi.nl/tools/elan/EAFv3.0.xsd")
        header = etree.SubElement(root, "HEADER", MEDIA_FILE="", TIME_UNITS="milliseconds")
        is_wav = audio_path.suffix.lower() == ".wav"
        etree.SubElement(
            header,
            "MEDIA_DESCRIPTOR",
            MEDIA_URL=audio_path.resolve().as_uri(),
            RELATIVE_MEDIA_URL=os.path.join(".", os.path.relpath(audio_path.resolve(), directory.resolve())),
            MIME_TYPE="audio/x-wav" if is_wav else mimetypes.guess_type(audio_path)[0] or "audio/*",
        )
        etree.indent(root, "    ")
        return cls(root)

    @property
    def media_links(self) -> list[MediaLink]:
        """The linked media files, each with its relative path first."""
        links = []
        for descriptor in self._root.iterfind("HEADER/MEDIA_DESCRIPTOR"):
            urls = [url for key in ("RELATIVE_MEDIA_URL", "MEDIA_URL") if (url := descriptor.get(key))]
            # ELAN writes URLs without percent-encoding, and other programs write them with it.
            spellings = dict.fromkeys(spelling for url in urls for spelling in (url, unquote(url)))
            paths = [PurePosixPath(url.removeprefix("file:").replace("\\", "/")) for url in spellings]
            is_audio = descriptor.get("MIME_TYPE", "").startswith("audio")
            links.append(MediaLink(paths, (_parse_milliseconds(descriptor, "TIME_ORIGIN") or 0) / 1000, is_audio))
        return links

    def get_time_origin(self, audio_path: Path) -> float:
        """Return the TIME_ORIGIN in seconds of the link that matches `audio_path` best: by name, stem or media type."""
        name = PurePosixPath(fold_name(audio_path.name))

        def rank_link(link: MediaLink) -> tuple[bool, bool, bool]:
            names = [PurePosixPath(fold_name(path.name)) for path in link.paths]
            return name in names, any(other.stem == name.stem for other in names), link.is_audio

        links = self.media_links
        best_rank = max(map(rank_link, links), default=None)
        origins = {link.time_origin for link in links if rank_link(link) == best_rank}
        if len(origins) > 1:
            raise UserError(f"its media files differ in TIME_ORIGIN, and none is {audio_path.name}; link that in ELAN")
        return origins.pop() if origins else 0.0

    @cached_property
    def _tiers(self) -> list[_Element]:
        return self._root.findall("TIER")

    @property
    def tier_names(self) -> list[str]:
        """Each tier's TIER_ID, in file order."""
        return [tier.get("TIER_ID", "") for tier in self._tiers]

    @property
    def parent_names(self) -> list[str]:
        """Each tier's PARENT_REF, or ''."""
        return [tier.get("PARENT_REF", "") for tier in self._tiers]

    @property
    def type_names(self) -> list[str]:
        """Each tier's LINGUISTIC_TYPE_REF."""
        return [tier.get("LINGUISTIC_TYPE_REF", "") for tier in self._tiers]

    @property
    def participants(self) -> list[str]:
        """Each tier's PARTICIPANT, or else that of its nearest ancestor, or else ''."""
        tiers_by_name = dict(zip(self.tier_names, self._tiers, strict=True))

        def find_participant(tier: _Element) -> str:
            for _ in self._tiers:  # bounds a cycle of PARENT_REFs
                if tier.get("PARTICIPANT") or tier.get("PARENT_REF") not in tiers_by_name:
                    break
                tier = tiers_by_name[tier.attrib["PARENT_REF"]]
            return tier.get("PARTICIPANT", "")

        return list(map(find_participant, self._tiers))

    @cached_property
    def _slot_times(self) -> dict[str | None, float | None]:
        slots = self._root.iterfind("TIME_ORDER/TIME_SLOT")
        return {slot.get("TIME_SLOT_ID"): _parse_milliseconds(slot, "TIME_VALUE") for slot in slots}

    @cached_property
    def _annotations(self) -> dict[str | None, _Element]:
        return {element.get("ANNOTATION_ID"): element for element in self._root.iterfind("TIER/ANNOTATION/*")}

    @cached_property
    def _subdivision_ids(self) -> set[str | None]:
        """The ids of reference annotations that share their parent with another annotation of their tier."""
        ids = set()
        for tier in self._tiers:
            children = tier.findall("ANNOTATION/REF_ANNOTATION")
            child_counts = Counter(child.get("ANNOTATION_REF") for child in children)
            ids |= {child.get("ANNOTATION_ID") for child in children if child_counts[child.get("ANNOTATION_REF")] > 1}
        return ids

    def read_tier(self, tier_index: int, audio_path: Path) -> tuple[Tier, int]:
        """Return a tier's non-empty annotations that have times, and the number of those that have none.

        An annotation has no times if a time slot of it is unaligned, or if it is part of a symbolic subdivision.
        """
        origin = self.get_time_origin(audio_path) * 1000
        entries, unaligned_count = [], 0
        for annotation in self._tiers[tier_index].iterfind("ANNOTATION/*"):
            if (text := str(annotation.xpath("string(ANNOTATION_VALUE)"))).strip():
                start, end = self._resolve_times(annotation)
                if start is None or end is None:
                    unaligned_count += 1
                else:
                    entries.append(((start + origin) / 1000, (end + origin) / 1000, text))
        tier_end = max((end for _, end, _ in entries), default=0.0)
        return Tier(self._tiers[tier_index].get("TIER_ID", ""), 0.0, tier_end, entries), unaligned_count

    def _resolve_times(self, annotation: _Element) -> tuple[float | None, float | None]:
        for _ in self._tiers:  # each reference leads to a parent tier
            if annotation.tag != "REF_ANNOTATION":
                start_slot = _get_reference(annotation, "TIME_SLOT_REF1", self._slot_times)
                end_slot = _get_reference(annotation, "TIME_SLOT_REF2", self._slot_times)
                return self._slot_times[start_slot], self._slot_times[end_slot]
            if annotation.get("ANNOTATION_ID") in self._subdivision_ids:
                return None, None
            annotation = self._annotations[_get_reference(annotation, "ANNOTATION_REF", self._annotations)]
        raise UserError(f"line {annotation.sourceline}: ANNOTATION_REF forms a cycle; repair the file in ELAN")

    def add_tiers(self, tiers: Mapping[str, Sequence[Entry]], audio_path: Path) -> None:
        """Append independent tiers. EAF times are unsigned, so intervals are clipped at the recording's TIME_ORIGIN."""
        root, origin = self._root, self.get_time_origin(audio_path)
        type_names = {element.get("LINGUISTIC_TYPE_ID", "") for element in root.iterfind("LINGUISTIC_TYPE")}
        type_name = find_unused_name(_LINGUISTIC_TYPE, type_names)
        used_ids = {value for element in root.iter("*") for key, value in element.items() if key.endswith("_ID")}
        last_id_property = root.find("HEADER/PROPERTY[@NAME='lastUsedAnnotationId']")
        last_id = (last_id_property.text or "").strip() if last_id_property is not None else ""
        annotation_ids = _generate_ids("a", int(last_id) + 1 if last_id.isdecimal() else 1, used_ids)
        slot_ids = _generate_ids("ts", 1, used_ids)
        if (time_order := root.find("TIME_ORDER")) is None:
            time_order = self._insert_section(etree.Element("TIME_ORDER"))
        for name, entries in tiers.items():
            tier = etree.Element("TIER", LINGUISTIC_TYPE_REF=type_name, TIER_ID=find_unused_name(name, self.tier_names))
            for start, end, text in entries:
                times = max(round((start - origin) * 1000), 0), round((end - origin) * 1000)
                if times[1] <= times[0]:
                    continue
                attributes = {"ANNOTATION_ID": next(annotation_ids)}
                for key, time in zip(("TIME_SLOT_REF1", "TIME_SLOT_REF2"), times, strict=True):
                    attributes[key] = next(slot_ids)
                    etree.SubElement(time_order, "TIME_SLOT", TIME_SLOT_ID=attributes[key], TIME_VALUE=str(time))
                annotation = etree.SubElement(etree.SubElement(tier, "ANNOTATION"), "ALIGNABLE_ANNOTATION", attributes)
                etree.SubElement(annotation, "ANNOTATION_VALUE").text = text
                if last_id_property is not None:
                    last_id_property.text = attributes["ANNOTATION_ID"].removeprefix("a")
            self._tiers.append(self._insert_section(tier))
        etree.indent(time_order, "    ", level=1)
        self._insert_section(etree.Element("LINGUISTIC_TYPE", LINGUISTIC_TYPE_ID=type_name, TIME_ALIGNABLE="true"))
        for cached_name in ("_slot_times", "_annotations"):
            self.__dict__.pop(cached_name, None)

    def _insert_section(self, section: _Element) -> _Element:
        """Insert a child of the root at the position that the schema's sequence requires."""
        sequence = ["LICENSE", "HEADER", "TIME_ORDER", "TIER", "LINGUISTIC_TYPE"]
        earlier_tags = sequence[: sequence.index(str(section.tag)) + 1]
        index = max((index + 1 for index, child in enumerate(self._root) if child.tag in earlier_tags), default=0)
        etree.indent(section, "    ", level=1)
        if index:
            section.tail, self._root[index - 1].tail = self._root[index - 1].tail, "\n    "
        self._root.insert(index, section)
        return section

    def write(self, path: Path) -> None:
        """Write the document in UTF-8."""
        with open_atomic_file(path) as stream:
            stream.write(etree.tostring(self._root.getroottree(), encoding="UTF-8", xml_declaration=True) + b"\n")


def _parse_milliseconds(element: _Element, key: str) -> float | None:
    if not (text := element.get(key, "").strip()):
        return None
    try:
        if math.isfinite(milliseconds := float(text)):
            return milliseconds
    except ValueError:
        pass
    raise UserError(f"line {element.sourceline}: {key} is '{text[:40]}'; give a number of milliseconds")


def _get_reference(annotation: _Element, key: str, targets: Mapping[str | None, object]) -> str | None:
    if (target_id := annotation.get(key)) not in targets:
        problem = f"{key} of annotation '{annotation.get('ANNOTATION_ID')}' is '{target_id}', which does not exist"
        raise UserError(f"line {annotation.sourceline}: {problem}; remove that annotation")
    return target_id


def _generate_ids(prefix: str, first_number: int, used_ids: set[str]) -> Iterator[str]:
    return (new_id for number in count(first_number) if (new_id := f"{prefix}{number}") not in used_ids)
