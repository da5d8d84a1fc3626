"""The sets of inputs that are made up, and their sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from companionforge_rewrite.engine.stages import Progress
from companionforge_rewrite.errors import InputError, RunError
from companionforge_rewrite.runtime import is_interpreted
from companionforge_rewrite.verification import bodies
from companionforge_rewrite.verification.feeds import Case
from companionforge_rewrite.verification.making import patterns, search
from companionforge_rewrite.verification.making.clues import Clues
from companionforge_rewrite.verification.making.patterns import Pattern, Window
from companionforge_rewrite.verification.making.plans import PROBE_ROWS, Floats, Plan
from companionforge_rewrite.verification.making.slots import needs, slots_of
from companionforge_rewrite.verification.models import Model
from companionforge_rewrite.verification.pairs import Pair
from companionforge_rewrite.verification.worker import Arrays

VOXELS = 600  # a full window of 8 x 8 x 8, and some more
INTERPRETED_VOXELS = 72
MAX_WINDOW_VOXELS = 5000
MEMORY_BUDGET = 2**31  # what the original may take for its rows, in bytes
_MAX_WINDOWS = 3
_GROWTH = 8  # of the rows, for a node or a limit that the usual number does not reach
_SPARE_FLOATS = {
    "larger": Floats(0, 4),
    "positive": Floats(1, 0.15),
    "mostly positive": Floats(1, 1),
    "mostly negative": Floats(-1, 1),
    "smaller": Floats(0, 0.1),
}


class Maker:
    """Whatever back end is verified, the CPU's kernels say what is valid."""

    def __init__(self, pair: Pair[Any], seed: int, voxels: int | None, progress: Progress) -> None:
        if seed < 0 or (voxels is not None and voxels < PROBE_ROWS):
            raise InputError(
                f"made-up inputs need a seed from 0 up, and {PROBE_ROWS} voxels or more"
            )
        self._original, self._fused = pair.original, pair.fused.using("cpu")
        self._random, self._progress = np.random.default_rng(seed), progress
        self._refusal = ""
        beginning, clues = self._begin()
        self._windows = list(clues.windows)[:_MAX_WINDOWS] or [Window()]
        if voxels is None and pair.fused.backend and is_interpreted(pair.fused.backend):
            voxels = INTERPRETED_VOXELS
        largest = max(math.prod(window.size) for window in self._windows) * 9 // 8
        wanted = voxels or max(VOXELS, largest * (largest <= MAX_WINDOW_VOXELS))
        self._plan, self._rows = beginning, PROBE_ROWS
        self._most = voxels or _GROWTH * wanted
        self._is_broken = not self._runs(self._fused, beginning.probe())
        if not self._is_broken:
            self._plan = search.widen(
                beginning,
                clues,
                lambda plan: self._runs(self._fused, plan.probe()),
                lambda plan: self._is_valid(plan.probe()),
            )
            self._rows = self._affordable(wanted)

    def cases(self) -> list[Case]:
        wanted: list[tuple[str, Pattern, int]]
        if not self._plan.lists:
            wanted = [(f"random {n}", patterns.scattered, self._rows // n) for n in (1, 2, 3)]
        else:
            wanted = [
                ("faces and corners", patterns.faces, self._rows * 3 // 4),
                *((_title(window), window.filled, self._rows) for window in self._windows),
                ("scattered", patterns.scattered, self._rows * 7 // 8),
            ]
        made = (self._case(*each, Floats()) for each in wanted if not self._is_broken)
        return [case for case in made if case] or [self._probe()]

    def spares(self) -> Iterator[Case]:
        """Other floats, for a model in which the usual ones leave an output empty, zero or NaN.

        Then more rows, of which a node may get only the last.
        """
        for label, floats in _SPARE_FLOATS.items():
            if case := self._case(f"{label} floats", self._windows[0].filled, self._rows, floats):
                yield case

        if (rows := self._affordable(self._most)) > self._rows and (
            case := self._case("more rows", patterns.scattered, rows, Floats())
        ):
            yield case

    def beyond(self) -> Iterator[Case]:
        """Sets that go just past where the models stop, whether or not they take them."""
        plan, random = self._plan, np.random.default_rng(0)
        for voxels in plan.lists:
            for axis, column in enumerate(voxels.columns, 4 - len(voxels.columns)):
                start, stop = plan.spans[column].start, plan.spans[column].stop
                for span in (range(start, stop + 1), range(start - 1, stop)):
                    wider, pattern = plan.with_span(column, span), patterns.ends(axis)
                    rows = len(pattern(wider.box(voxels)))
                    fits = all(
                        rows <= each.axes[0].slot.rows(rows) <= patterns.volume(wider.box(each))
                        for each in plan.lists
                    )
                    if fits:
                        feed = wider.feed(pattern, rows, random, Floats())
                        yield Case("made up, one cell past the grid", feed)
        for column, span in plan.spans.items():
            if column.number is None:  # a table of rows, or labels
                least = -1 if column.slot.dtype.kind == "i" else 0
                for indices in (range(span.start, span.stop + 1), range(least, span.stop)):
                    yield Case("made up, one index more", plan.with_span(column, indices).probe())
        for rows in dict.fromkeys((self._rows, self._affordable(self._most))):
            feed = plan.feed(self._windows[0].filled, rows, random, Floats())
            yield Case(f"made up, {rows} rows", feed)

    def typical(self) -> Case:
        return self._case("scattered", patterns.scattered, self._rows, Floats()) or self._probe()

    def odd_cases(self) -> list[Case]:
        """Those that not every model takes. The original is asked first, as it may die of them."""
        plan, feeds = self._plan, {}
        counted = [slot for slot in plan.slots if None in slot.dims]
        if counted and any(node.op_type == "If" for node in self._fused.graph.all_nodes()):
            nothing = {slot.name: np.empty(slot.shape(0), slot.dtype) for slot in counted}
            feeds["no rows"] = plan.probe() | nothing
        if plan.lists and not self._is_broken:
            rows = max(PROBE_ROWS, self._rows // 4)
            scattered = self._scattered(plan, rows)
            if self._is_valid(repeated := plan.with_repeats(scattered)):
                feeds["repeated voxels"] = repeated
            else:  # the original may name no winner among rows that differ
                feeds["repeated rows"] = plan.with_equal_rows(scattered)
            for axis in (axis for voxels in plan.lists for axis in voxels.axes):
                if axis.slot.dtype.kind != "u":
                    plan = plan.with_span(axis, range(-2, len(plan.spans[axis]) - 2))
            feeds["across zero"] = self._scattered(plan, rows)
        return [
            Case(f"made up, {label}", feed)
            for label, feed in feeds.items()
            if self._runs(self._original, feed) and (label == "no rows" or self._is_valid(feed))
        ]

    @staticmethod
    def _scattered(plan: Plan, rows: int) -> Arrays:
        return plan.feed(patterns.scattered, rows, np.random.default_rng(0), Floats())

    def _probe(self) -> Case:
        return Case("made up, a few rows", self._plan.probe())

    def _begin(self) -> tuple[Plan, Clues]:
        slots, refusals = slots_of(self._original.graph), []
        for plan, clues in search.beginnings(bodies.with_rows(self._fused), slots):
            if self._is_valid(plan.probe()):
                return plan, clues
            refusals.append(self._refusal)
        voxels = {column.slot for each in plan.lists for column in each.columns}
        integers = [slot for slot in slots if slot.is_integer]
        suspects = [slot for slot in integers if slot not in voxels] or integers or slots
        raise needs([slot.name for slot in suspects], f"on a guess, {refusals[0]}")

    def _affordable(self, wanted: int) -> int:
        """Double the rows while the original would fit even if it took their square in memory."""
        if all(None not in slot.dims for slot in self._plan.slots):
            return PROBE_ROWS
        wanted = max(PROBE_ROWS, min(wanted, self._room(self._plan)))
        self._runs(self._original, self._plan.probe())
        fixed = self._original.runner.peak_bytes or 0  # such as a dense grid
        for halvings in range(int(math.log2(wanted / PROBE_ROWS)), 0, -1):
            rows = wanted >> halvings
            self._progress("make inputs", rows, wanted)
            if not self._runs(self._original, self._scattered(self._plan, rows)):
                continue  # perhaps for its values, which `_case` will change
            if 4 * ((self._original.runner.peak_bytes or 0) - fixed) > MEMORY_BUDGET:
                return rows
        return wanted

    @staticmethod
    def _room(plan: Plan) -> int:
        """The rows that leave a quarter of the smallest box empty."""
        return min((patterns.volume(plan.box(x)) * 3 // 4 for x in plan.lists), default=2**62)

    def _case(self, label: str, pattern: Pattern, rows: int, floats: Floats) -> Case | None:
        """A set that is refused is tried with fewer rows, a smaller box or smaller floats."""
        retreats = itertools.product(range(self._rows.bit_length() - 3), range(3), range(2))
        for row_halvings, box_halvings, is_calm in sorted(retreats, key=sum):
            plan = _shrunk(self._plan, box_halvings)
            count = max(PROBE_ROWS, min(rows >> row_halvings, self._room(plan)))
            if all(
                patterns.volume(plan.box(voxels)) >= voxels.axes[0].slot.rows(count)
                for voxels in plan.lists
            ):
                calmed = floats._replace(spread=floats.spread / 8**is_calm)
                feed = plan.feed(pattern, count, self._random, calmed)
                if self._is_valid(feed):
                    return Case(f"made up, {label}", feed)
        return None

    def _is_valid(self, feed: Arrays) -> bool:
        """A fused model that fails, other than by refusing, has a fault for `verify` to report."""
        try:
            self._fused.run(feed)
        except RunError as error:
            if error.is_refusal:
                self._refusal = f"the fused model refuses: {error}"
                return False
        return self._runs(self._original, feed)

    def _runs(self, model: Model[Any], feed: Arrays) -> bool:
        try:
            model.run(feed)
        except RunError as error:
            self._refusal = f"{model.path} fails: {error}"
            return False
        return True


def _title(window: Window) -> str:
    start = [start % size for size, start in zip(*window, strict=True)]
    return f"a solid {' x '.join(map(str, window.size))} block" + f" at {start}" * any(start)


def _shrunk(plan: Plan, halvings: int) -> Plan:
    for voxels in plan.lists:
        for axis in voxels.axes:
            span = plan.spans[axis]
            plan = plan.with_span(axis, span[: max(3, len(span) >> halvings)])
    return plan
