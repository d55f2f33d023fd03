"""When a stream is closed for its reader. The SDK's streams and a pipeline's share this rule.

Inside a `with` block a stream stays open until the block ends, so one loop may `break` and another go on.
With no block, it is closed as soon as a loop over it ends. A blocking stream subclasses `ClosingIterator`
and defines `__next__` and `close`. An async one subclasses `AsyncClosingIterator` and defines `__anext__`
and `aclose`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class ClosingIterator(ABC, Generic[T]):
    _in_block = False

    @abstractmethod
    def __next__(self) -> T: ...

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        self._in_block = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Generator[T, None, None]:
        # A generator, so that `break` is noticed even while the stream itself is still in a variable.
        try:
            while True:
                yield self.__next__()
        except StopIteration:
            return
        finally:
            if not self._in_block:
                self.close()


class AsyncClosingIterator(ABC, Generic[T]):
    _in_block = False

    @abstractmethod
    async def __anext__(self) -> T: ...

    @abstractmethod
    async def aclose(self) -> None: ...

    async def __aenter__(self) -> Self:
        self._in_block = True
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def __aiter__(self) -> AsyncGenerator[T, None]:
        try:
            while True:
                yield await self.__anext__()
        except StopAsyncIteration:
            return
        finally:
            if not self._in_block:
                await self.aclose()
