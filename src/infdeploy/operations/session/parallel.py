"""Runs work on many items at once, in threads."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")


def in_parallel(work: Callable[[Item], Value], items: Iterable[Item], limit: int | None = None) -> list[Value]:
    """The results, in order. Unlike an executor's, these threads do not hold up the exit after Ctrl-C."""
    listed = list(items)
    if len(listed) == 1:
        return [work(listed[0])]
    waiting, taking = iter(enumerate(listed)), threading.Lock()
    results: dict[int, Value] = {}
    errors: list[BaseException] = []

    def worker() -> None:
        while True:
            with taking:
                taken = None if errors else next(waiting, None)
            if taken is None:
                return
            try:
                results[taken[0]] = work(taken[1])
            except BaseException as error:
                errors.append(error)

    threads = [threading.Thread(target=worker, daemon=True) for _ in range(min(limit or len(listed), len(listed)))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(listed))]


def by_item(work: Callable[[Item], Value], items: Iterable[Item], limit: int | None = None) -> dict[Item, Value]:
    """The results of `in_parallel`, each under its item."""
    listed = list(items)
    return dict(zip(listed, in_parallel(work, listed, limit), strict=True))


def in_parallel_to_the_end(work: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
    """Is `in_parallel` for work that every item must get, even if another's fails. Raises the first failure."""
    failures: dict[int, Exception] = {}

    def attempt(numbered: tuple[int, Item]) -> list[Value]:
        try:
            return [work(numbered[1])]
        except Exception as failure:
            failures[numbered[0]] = failure
            return []

    results = in_parallel(attempt, enumerate(items))
    if failures:
        raise failures[min(failures)]
    return [value for (value,) in results]
