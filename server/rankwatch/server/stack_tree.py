"""A dump's stacks merged into trees: the rarest path first, and library frames folded."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from rankwatch.diagnosis.places import short_file
from rankwatch.diagnosis.wording import printable, ranks_text
from rankwatch.probe.ownership import RUNTIME, ownership
from rankwatch.server.records import Dump, Frame, Stack

MAX_BRANCHES = 8
MAX_STACKS = 40
MAX_TREES = 12
MIN_FOLD = 3
MAIN = "main thread"


@dataclass
class Run:
    """Frames that follow each other, outermost first."""

    frames: list[Frame]
    own: bool
    folded: bool


@dataclass
class Branch:
    ranks: list[int]
    runs: list[Run]
    notes: list[str] = field(default_factory=list)
    branches: list["Branch"] = field(default_factory=list)
    hidden: list[int] = field(default_factory=list)
    """The ranks on branches that are too many to show."""


@dataclass
class Tree:
    task: str
    root: Branch


def frame_text(frame: Frame) -> str:
    return printable(f"{frame.function}  {short_file(frame.file)}:{frame.line}")


def runs_in(frames: list[Frame], best: int, is_leaf: bool) -> list[Run]:
    """The innermost frame is never folded, since it says what the stack is doing."""
    runs = []
    for own, alike in groupby(frames, key=lambda frame: RUNTIME < best <= ownership(frame.file)):
        run = list(alike)
        runs.append(Run(run, own, not own and len(run) >= MIN_FOLD))
    if is_leaf and runs and runs[-1].folded:
        runs.append(Run([runs[-1].frames.pop()], False, False))
    return runs


def notes_of(stack: Stack) -> list[str]:
    return [note for note in (stack.waits_on, stack.holds_gil and "holds the GIL") if note]


def single(stack: Stack) -> Branch:
    return _branch([stack], 0, _best([stack]), [MAX_STACKS])


def _best(stacks: list[Stack]) -> int:
    return max(
        (ownership(frame.file) for stack in stacks[:100] for frame in stack.frames), default=0
    )


def _branch(stacks: list[Stack], depth: int, best: int, budget: list[int]) -> Branch:
    shared: list[Frame] = []
    while True:
        parts: dict[Frame | None, list[Stack]] = defaultdict(list)
        for stack in stacks:
            parts[stack.frames[-depth - 1] if depth < len(stack.frames) else None].append(stack)
        frame = next(iter(parts))
        if len(parts) > 1 or frame is None:
            break
        shared.append(frame)
        depth += 1
    ending = parts.pop(None, [])
    branch = Branch(_ranks(stacks), runs_in(shared, best, not parts))
    branch.notes = list(dict.fromkeys(note for stack in ending for note in notes_of(stack)))[:3]
    ordered = sorted(parts.values(), key=lambda part: sum(len(stack.ranks) for stack in part))
    for index, part in enumerate(ordered):
        if (index < MAX_BRANCHES - 1 and budget[0] > 0) or (
            part is ordered[-1] and budget[0] > -MAX_STACKS
        ):
            budget[0] -= 1
            branch.branches.append(_branch(part, depth, best, budget))
        else:
            branch.hidden += _ranks(part)
    return branch


def _ranks(stacks: list[Stack]) -> list[int]:
    return sorted({rank for stack in stacks for rank in stack.ranks})


def trees_of(dump: Dump) -> list[Tree]:
    by_task: dict[str, list[Stack]] = defaultdict(list)
    for stack in dump.stacks:
        by_task[stack.task].append(stack)
    budget = [MAX_STACKS]
    return [
        Tree(task, _branch(stacks, 0, _best(stacks), budget))
        for task, stacks in list(by_task.items())[:MAX_TREES]
    ]


def dump_lines(dump: Dump, every_task: bool) -> Iterator[str]:
    yield f"{dump.answered:,} of {dump.asked:,} ranks answered"
    for gap in dump.gaps:
        yield printable(f"  {ranks_text(gap.ranks)}: {gap.reason}")
    trees = trees_of(dump)
    shown = [tree for tree in trees if every_task or tree.task in (MAIN, "DataLoader worker")]
    for tree in shown:
        yield ""
        yield printable(f"{tree.task}: {ranks_text(tree.root.ranks)}")
        yield from _lines(tree.root, "  ")
    if len(shown) < len(trees):
        yield ""
        yield f"({len(trees) - len(shown)} other kinds of thread or child; --all shows them)"


def _lines(branch: Branch, indent: str) -> Iterator[str]:
    for run in branch.runs:
        if run.folded:
            yield f"{indent}({len(run.frames)} library frames)"
        else:
            yield from (indent + frame_text(frame) for frame in run.frames)
    yield from (f"{indent}[{printable(note)}]" for note in branch.notes)
    for each in branch.branches:
        yield f"{indent}+ {ranks_text(each.ranks)}"
        yield from _lines(each, f"{indent}|   ")
    if branch.hidden:
        yield f"{indent}+ {ranks_text(branch.hidden)}, in other places"
