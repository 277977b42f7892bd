"""Findings about compiled programs, in the user's terms and the program's own standard."""

from offloom.analysis.findings import Finding, Findings, shortened
from offloom.analysis.native_check.pages import Note
from offloom.analysis.native_check.records import Block, Subject, Write
from offloom.programs import native, sources

_NO_LINES = "Build the program with -g to see the names of its variables and its lines."
_WORDS = {  # OpenMP's, and OpenACC's
    "in": ("map(to: {})", "copyin({})"),
    "out": ("map(from: {})", "copyout({})"),
    "both": ("map(tofrom: {})", "copy({})"),
    "send": ("target update to({})", "update device({})"),
    "fetch": ("target update from({})", "update self({})"),
    "release": ("target exit data map(release: {})", "exit data delete({})"),
}


class Stories:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def uninitialized(self, block: Block, note: Note, region: str) -> None:
        it, reader = block.subject, self._code(note.code, region)
        if block.last_copy:
            cause = f"The copy at {self._at(block.last_copy)} did not cover that part."
        else:
            cause = f"It was mapped at {self._at(block.location)} with no copy to the device."
        if block.skipped_in:
            cause += f" {self._copied_nothing(block)}"
        fix = (
            _say(it, "send")
            if block.skipped_in or block.last_copy
            else f"{_say(it, 'in')} or {_say(it, 'both')}"
        )
        story = f"{shortened(reader)} reads {_called(it)} at byte {note.offset}, which nothing has filled."
        self._add(
            "uninitialized-read",
            it,
            block.location,
            reader,
            story,
            cause,
            f"Use {fix}, or write it before it is read.",
        )

    def stale(self, block: Block, note: Note, region: str) -> None:
        it, reader = block.subject, self._code(note.code, region)
        since = f"the copy at {self._at(block.last_copy)}" if block.last_copy else "the program's start"
        story = (
            f"{_called(it)} changed on the host after {since}, and {shortened(reader)} reads the device's old value "
            f"at byte {note.offset}."
        )
        fix = f"Use {_say(it, 'send')} before the region at {self._at(region)}."
        self._add("stale-read", it, block.location, reader, story, self._copied_nothing(block), fix)

    def outside(self, block: Block, note: Note, region: str) -> None:
        it, culprit = block.subject, self._code(note.code, region)
        side = (
            f"{-note.offset} bytes before" if note.offset < 0 else f"at byte {note.offset}, past the end of"
        )
        story = (
            f"{shortened(culprit)} {'writes' if note.writes else 'reads'} {_called(it)} {side} the section of "
            f"{it.nbytes} bytes that was mapped at {self._at(block.location)}."
        )
        self._add(
            "out-of-bounds",
            it,
            block.location,
            culprit,
            story,
            "Map all that the region uses, or correct the index.",
        )

    def unmapped(self, block: Block, note: Note, region: str) -> None:
        it, culprit = block.subject, self._code(note.code, region)
        story = (
            f"{shortened(culprit)} {'writes' if note.writes else 'reads'} the host's memory through {_called(it)}: "
            f"nothing that it points at is mapped at {self._at(region)}. A GPU would fault."
        )
        fix = (
            f"Map a section of it, with {_say(it, 'both' if note.writes else 'in')} and the section's bounds."
        )
        self._add("out-of-bounds", it, "", culprit, story, fix)

    def overlong(self, it: Subject, array: range, location: str) -> None:
        story = (
            f"The section of {_called(it)} at {self._at(location)} has {it.nbytes} bytes from byte "
            f"{it.address - array.start}, but the array has only {len(array)}."
        )
        fix = "Correct the section's bounds: in C the second is a length. This run left out the excess."
        self._add("out-of-bounds", it, str(array.start), self._line(location), story, fix)

    def lost(self, block: Block, write: Write, offset: int, location: str, is_overwritten: bool) -> None:
        it, writer = block.subject, self._code(write.code, write.location)
        end = "overwrites it with the host's" if is_overwritten else "frees it"
        story = (
            f"{shortened(writer)} writes {_called(it)} on the device, and the construct at {self._at(location)} {end}. "
            f"The value at byte {offset} was neither read again nor copied back."
        )
        cause, fix = "", f"Use {_say(it, 'both' if block.was_sent else 'out')} at {self._at(block.location)}"
        if block.skipped_out:
            cause = f"The clause at {self._at(block.skipped_out)} copied nothing back, because it was still mapped."
        elif block.last_copy_back:
            cause = f"The copy back at {self._at(block.last_copy_back)} did not include that value."
        if is_overwritten or location != block.location:
            fix = f"Use {_say(it, 'fetch')} before {self._at(location)}"
            fix += "" if is_overwritten else f", or {_say(it, 'out')} where the mapping ends"
        self._add("lost-write", it, block.location, writer, story, cause, f"{fix}, for all that is written.")

    def leak(self, it: Subject, location: str) -> None:
        story = f"{_called(it)} was mapped at {self._at(location)}, and is still mapped at exit."
        fix = f"Use {_say(it, 'release')} once for each time that it is entered."
        self._add("leak", it, location, self._line(location), story, fix)

    def _copied_nothing(self, block: Block) -> str:
        if not block.skipped_in:
            return ""
        clause = _say(block.subject, "in")
        return f"{clause} or its like at {self._at(block.skipped_in)} copied nothing, because it was already present."

    def _add(self, kind: str, it: Subject, origin: str, location: str, *sentences: str) -> None:
        """A variable that one construct maps has one bug of a kind, whichever lines show it."""
        if not it.name and location in native.stand_ins:
            self._findings.note(_NO_LINES)
        finding = Finding(kind, it.name or it.text, location, "\n".join(filter(None, sentences)))
        self._findings.add(finding, (kind, it.name or it.nbytes, origin))

    def _line(self, location: str) -> str:
        line = sources.locate(location)
        if line in native.stand_ins or "." not in line:  # or Clang's "function:line"
            self._findings.note(_NO_LINES)
        return line

    def _at(self, location: str) -> str:
        return shortened(self._line(location))

    def _code(self, address: int, region: str) -> str:
        """An instruction with no line, such as one of `memcpy`, goes by its region's."""
        return (address and sources.line_at(address)) or self._line(region)


def _called(it: Subject) -> str:
    return f"`{it.name}`" if it.name else f"the data at {it.text}"


def _say(it: Subject, word: str) -> str:
    return f"`{_WORDS[word][it.openacc].format(it.name or '...')}`"
