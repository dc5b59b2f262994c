"""Running the compiled search on the frontier's parts, on every core."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.program import Program
from dagnorm.verification.clock import Clock
from dagnorm.verification.compiled.branching import Explored, Levels, explore
from dagnorm.verification.compiled.reduction import Root
from dagnorm.verification.compiled.relu_dag import Part, ReluDag
from dagnorm.verification.frontier import BoxPart, DagPart, Frontier
from dagnorm.verification.regions import FEW_COORDINATES, Boxes


class DagSplitter:
    """The kernel runs without the GIL. All that touches the frontier or the goals holds a lock."""

    def __init__(self, program: Program, box: Boxes, frontier: Frontier, clock: Clock) -> None:
        self.program, self.box, self.frontier, self.goals = program, box, frontier, frontier.goals
        self._clock, self._lock = clock, threading.Lock()

    def run(self, seconds: float) -> None:
        """Work for some time, or until the frontier's next part is none for the compiled search."""
        with self._clock.paused():
            threads = _load_kernel()
        stretch = Clock(max(seconds, 0))
        # Threads that each search a part gain far more than BLAS's threads do on one product.
        with _thread_pools().limit(limits=1, user_api="blas"):
            others = min(threads, len(self.frontier)) - 1
            with ThreadPoolExecutor(max(others, 1)) as pool:
                tasks = [pool.submit(self._work, stretch) for _ in range(others)]
                self._work(stretch)
                for task in tasks:
                    task.result()

    def _work(self, stretch: Clock) -> None:
        goals = self.goals
        while True:
            with self._lock:
                if not (entry := self.frontier.pop(DagPart)):
                    return
                goal, bound, (root, part) = entry.goal, float(entry.bound), entry.part
                levels = Levels(goals.target[goal], goals.enough(goal, bound), goals.reached[goal])
            splits_inputs = root.is_table or len(part.low) - 1 <= FEW_COORDINATES
            found = explore(root.dag, part, bound, levels, splits_inputs)
            with self._lock, np.errstate(all="ignore"):
                self._file(goal, root, found)
                if stretch.is_up or goals.has_candidate:
                    return

    def _file(self, goal: int, root: Root, found: Explored) -> None:
        """Offer the best point, and put each part that is left where it belongs."""
        if found.value < self.goals.reached[goal]:
            self._offer(root, found.point)
        for bound, part in found.waiting:
            self.frontier.push(goal, bound, DagPart(root, part))
        for bound, part in found.leaves:
            # A table has one row and no split ReLUs, so the bound on its leaf is exact already.
            if bound <= self.goals.target[goal] and not root.is_table:
                from dagnorm.verification.compiled.leaves import solve_leaf

                solved, point = solve_leaf(part)
                self._offer(root, point)
                bound = max(bound, solved)
            self.goals.give_up(goal, bound)
        for bound, part in found.blurred:
            self._start_again(goal, bound, root, part)

    def _start_again(self, goal: int, bound: float, root: Root, part: Part) -> None:
        """A far smaller box needs a smaller allowance for rounding, which a new sweep will find."""
        low, high = root.in_full(part.low), root.in_full(part.high)
        if not part.sign.any() and (high - low < (root.high - root.low) / 2).any():
            self.frontier.push(goal, bound, BoxPart(low, high))
        else:
            self.goals.give_up(goal, bound)

    def _offer(self, root: Root, variables: Floats) -> None:
        points = root.in_full(variables)[None]
        self.goals.offer(points, self.program(self.box.inputs(points)))


@cache
def _load_kernel() -> int:
    """Load the machine code, or compile it on first use. Return how many threads may run it."""
    from numba import config

    one, none = np.ones(1), np.zeros(0)
    start = np.zeros(1, np.intp)
    dag = ReluDag(1, start[:0], one, start, none, start, none, np.ones((1, 1)), one)
    part = Part(dag, one, one, none, none, none, none, none, one)
    explore(dag, part, 0.0, Levels(0.0, 0.0, 1.0), True)
    _thread_pools()
    return config.NUMBA_NUM_THREADS


@cache
def _thread_pools() -> ThreadpoolController:
    import scipy.linalg  # noqa: F401 (this loads the BLAS that Numba calls)

    return ThreadpoolController()
