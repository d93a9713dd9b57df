"""Reads PTX as a graph of instructions, to ask what comes first on every path."""

import re
from collections import defaultdict

EDGE = "the kernel's start or end"


class Kernel:
    def __init__(self, text):
        self.name = text[: text.index("(")]
        self.instructions, labels = [EDGE], {}
        for line in map(str.strip, text[text.index("\n{\n") : text.index("\n}\n")].splitlines()):
            if re.fullmatch(r"\$\w+:", line):
                labels[line[:-1]] = len(self.instructions)
            elif ";" in line and not line.startswith((".", "//")):
                self.instructions.append(" ".join(line.split()))
        self._successors, self._predecessors = defaultdict(list), defaultdict(list)
        for index, line in enumerate(self.instructions):
            assert "brx.idx" not in line, "jump tables are not followed"
            targets = []
            if branch := re.search(r"\bbra(?:\.uni)? (\$\w+);", line):
                targets.append(labels[branch[1]])
            elif re.search(r"\b(ret|exit);", line):
                targets.append(0)
            if not targets or line.startswith("@"):
                targets.append((index + 1) % len(self.instructions))
            for target in targets:
                self._successors[index].append(target)
                self._predecessors[target].append(index)

    def opcodes(self, pattern):
        words = (word for line in self.instructions for word in re.findall(r"[a-z][\w.:]+", line))
        return {word for word in words if re.search(pattern, word)}

    def count(self, pattern):
        return len(self._find(pattern))

    def first_after(self, start, stop):
        """The instructions like `stop` that some path from one like `start` meets first."""
        return self._first(start, stop, self._successors)

    def last_before(self, start, stop):
        return self._first(start, stop, self._predecessors)

    def _find(self, pattern):
        return [index for index, line in enumerate(self.instructions) if re.search(pattern, line)]

    def _first(self, start, stop, edges):
        stops, seen = {0, *self._find(stop)}, set()
        pending = [neighbour for index in self._find(start) for neighbour in edges[index]]
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                pending += [] if index in stops else edges[index]
        return {self.instructions[index] for index in seen & stops}


def kernels_in(ptx):
    return [Kernel(text) for text in ptx.split(".entry ")[1:]]
