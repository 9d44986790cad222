"""Finds the user's source line behind an HLO instruction."""

import re

from ..support.source_lines import users_line


class HloSources:
    """Looks up the source lines of one HLO module's instructions.

    Older releases put the line in each instruction; newer ones refer to tables at the top of the module.
    """

    def __init__(self, text: str):
        head = re.split(r"\n(?:ENTRY )?%", text, maxsplit=1)[0]
        files = dict(re.findall(r'^(\d+) "(.*)"$', head.partition("FunctionNames")[0], re.MULTILINE))
        places = re.findall(r"^(\d+) \{file_name_id=(\d+) function_name_id=\d+ line=(\d+)", head, re.MULTILINE)
        located = {number: (files[file], int(line)) for number, file, line in places}
        frames = re.findall(r"^(\d+) \{file_location_id=(\d+) parent_frame_id=(\d+)", head, re.MULTILINE)
        offset = int(frames[0][2]) if frames else 0  # The first frame has no parent; some releases print that as 1.
        self._frames = {int(number): (located[place], int(parent) - offset) for number, place, parent in frames}

    def origin(self, metadata: str) -> tuple[str, str]:
        """Return an instruction's op name and source line, which the instructions partitioned from it share."""
        name = re.search(r'op_name="([^"]*)"', metadata)
        return name[1] if name else "", self.line(metadata)

    def line(self, metadata: str) -> str:
        if inline := re.search(r'source_file="([^"]*)" source_line=(\d+)', metadata):
            return users_line([(inline[1], int(inline[2]))])
        frame = int(match[1]) if (match := re.search(r"stack_frame_id=(\d+)", metadata)) else 0
        stack: list[tuple[str, int]] = []
        while frame in self._frames and len(stack) < 200:
            place, frame = self._frames[frame]
            stack.append(place)
        return users_line(stack)
