"""Has a CUDA graph check its modules before a replay, which calls none of them.

torch 2.11 has no hook for that, so two methods of its graphs are wrapped when an update is first captured.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

_Check = weakref.WeakMethod[Callable[[], None]]

#: Those of the capture that is under way. A process has at most one.
_capturing: set[_Check] = set()
_of_graph: weakref.WeakKeyDictionary[object, set[_Check]] = weakref.WeakKeyDictionary()


def check_before_each(method: Callable[[], None]) -> None:
    """Call this method once before each replay of the graph that is being captured, while its object lives."""
    _wrap(torch.cuda.CUDAGraph)
    _capturing.add(weakref.WeakMethod(method))


@functools.cache
def _wrap(graphs: Any) -> None:
    capture_end = graphs.capture_end
    replay = graphs.replay

    @functools.wraps(capture_end)
    def keep_checks(graph: object, *arguments: object, **keywords: object) -> object:
        _of_graph[graph] = _capturing.copy()
        _capturing.clear()
        return capture_end(graph, *arguments, **keywords)

    @functools.wraps(replay)
    def check_and_replay(graph: object, *arguments: object, **keywords: object) -> object:
        for reference in _of_graph.get(graph, ()):
            if (check := reference()) is not None:
                check()
        return replay(graph, *arguments, **keywords)

    graphs.capture_end = keep_checks
    graphs.replay = check_and_replay
