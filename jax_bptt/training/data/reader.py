"""Going through a loader pass after pass, and finding the same place again in a resumed run."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_bptt.engine.fingerprint import digest_of_arrays

FIRST_STEPS = 3
"""A run is known by these steps: a resumed one repeats them, and must get the same."""

_PLACES_KEPT = 2**13  # Ctrl-C may send a run back by all the steps since its last pause.
_BATCHES_COMPARED = 32
_ENDLESS = 2**40  # An endless grain data set has a length above this.


class Exhausted(ValueError):
    """The data have ended, and with them the run."""


class Place(NamedTuple):
    """Where a batch came from. The digests are kept only for a run with a checkpoint.

    Attributes:
        passes: the passes before its own.
        batches: the batches of its pass, up to and with itself.
        digest: of all batches so far, in their order.
        first_pass: the batches of the first pass so far, and the sum of their `_content`.
    """

    passes: int = 0
    batches: int = 0
    digest: str = ""
    first_pass: Sequence[int] = (0, 0)

    def after(self, batch: Any) -> "Place":
        count, content = self.first_pass
        first_pass = [count, content] if self.passes else [count + 1, content + _content(batch)]
        return Place(
            self.passes, self.batches + 1, digest_of_arrays([self.digest, batch]), first_pass
        )


def _content(batch: Any) -> int:
    """Its sum over a pass does not depend on the order of the rows, or on padding with zeros."""
    arrays = map(np.ascontiguousarray, jax.tree.leaves(batch))
    return sum(int(x.view(f"u{min(x.itemsize, 4)}").sum(dtype=np.uint64)) for x in arrays)


class Reader:
    """A loader's batches by their steps, which must be asked for in order.

    It reads in the caller's thread, so a loader needs no locks, and random numbers are drawn in
    the same order in every run. A loader may refill its arrays, so a training batch holds only
    until the next is read, unless it is one of the first few or is protected.

    Args:
        loader: anything that can be iterated again and again.
        arrays: makes a pytree of arrays from what the loader gives.
        name: the loader's name in errors.
        epochs: the number of passes, if it is limited.
        digests: whether the places need digests.
        trains: whether its batches are those of training steps.

    Attributes:
        length: the batches in a pass, or zero if the loader does not tell.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        arrays: Callable[[Any], Any],
        name: str,
        epochs: int | None = None,
        digests: bool = False,
        trains: bool = False,
    ) -> None:
        self.loader, self.epochs, self.length = loader, epochs, 0
        with contextlib.suppress(NotImplementedError, OverflowError):
            self.length = length if (length := operator.length_hint(loader)) < _ENDLESS else 0
        self._arrays, self._name, self._digests = arrays, name, digests
        self._trains, self._step, self._place = trains, 0, Place()
        self._iterator: Iterator[Any] | None = None
        self._error: BaseException | None = None
        self._batches, self._places = dict[int, Any](), dict[int, Place]()

    def read(self, step: int) -> Any:
        """The batch of this step. The first few and the latest can be read again."""
        while step >= self._step:
            if self._error is not None:
                raise self._error
            self._try_next(BaseException)
        return self._batches[step]

    def look_ahead(self, step: int, deferred: type[BaseException] = Exception) -> None:
        """Read this step's batch now, unless it starts a pass. An error waits for `read`."""
        if step == self._step and self._iterator is not None and self._error is None:
            self._try_next(deferred)

    def protect(self, step: int) -> None:
        """Copy this step's batch, if it has been read."""
        if step in self._batches:
            self._batches[step] = jax.tree.map(np.array, self._batches[step])

    def is_last(self, step: int) -> bool:
        """Whether its batch is the last of a pass, by the loader's length."""
        return self._places[step].batches == self.length

    def ends_pass(self, step: int) -> bool:
        """Whether a pass is complete after so many steps, as far as it has looked ahead."""
        if step == self._step:
            return step > 0 and self._iterator is None and self._error is None
        return step in self._places and step > 0 and self._places[step].batches == 1

    def place(self, step: int) -> Place:
        """That of one of the first or of the latest steps."""
        return self._places[step]

    def position(self, step: int) -> str:
        """The same, in words."""
        place = self._places[step] if step < self._step else self._place
        batch, number = place.batches + (step >= self._step), place.passes + 1
        if self._trains:
            return f"the batch for step {step}, which is batch {batch} of pass {number}"
        return f"batch {batch} of {self._name}" + f", in pass {number}" * (number > 1)

    def one_pass(self) -> Iterator[int]:
        """The steps of the next pass."""
        for step in itertools.count(self._step):
            self.read(step)
            yield step
            self.look_ahead(step + 1)
            if self.ends_pass(step + 1):
                return

    def replay(self, steps: int, pause: Callable[[int], Any]) -> Place:
        """Read the batches of so many steps again, and give the place of the last.

        None can be skipped, because the loader may count them or draw random numbers for them.
        `pause(step)` is called between two steps, where a validation may have been.
        """
        for step in range(1, steps + 1):
            self.read(step - 1)
            self.look_ahead(step)
            self.protect(step)
            pause(step)
        return self._places[steps - 1]

    def has_other_data(self, last: Place) -> bool:
        """Given that its batches are not those of a saved run, whether more than chance is why."""
        if isinstance(self.loader, Iterator):
            return False
        self._iterator, (count, content) = None, last.first_pass
        if self._has_fixed_order():
            return True
        contents = set[int]()
        # Three passes that agree have the same rows each time, and no random changes to them.
        for _ in range(3 if last.passes else 0):
            contents.add(sum(map(_content, self._first_of_pass(2 * count))))
            if content in contents or len(contents) > 1:
                return False
        return bool(contents)

    def go_on_from(self, steps: int, last: Place) -> None:
        """Take up a run in another order. Its last pass gets as many batches as it lacked."""
        done = self._step if isinstance(self.loader, Iterator) else 0
        self._iterator = self._iterator if done else iter(self.loader)
        for _ in itertools.islice(self._iterator or (), max(last.batches - done, 0)):
            pass
        self._step, self._place, self._error = steps, last, None
        self._batches, self._places = {}, {0: self._places[0], steps - 1: last}
        self.look_ahead(steps)
        self.protect(steps)

    def _has_fixed_order(self) -> bool:
        """A short loader is read many times, since two of its shuffles may agree."""
        seen, count = set[str](), 0
        for passes in range(_BATCHES_COMPARED):
            digests = [*map(digest_of_arrays, self._first_of_pass(_BATCHES_COMPARED))]
            seen.add("".join(digests))
            count += len(digests)
            if len(seen) > 1 or (passes and count > _BATCHES_COMPARED):
                break
        return len(seen) == 1

    def _first_of_pass(self, count: int) -> Iterator[Any]:
        return map(self._arrays, itertools.islice(self.loader, count))

    def _try_next(self, deferred: type[BaseException]) -> None:
        try:
            self._next()
        except deferred as error:
            self._error = error

    def _next(self) -> None:
        """Read a batch, or find that the pass has ended."""
        if self._iterator is None and self._step:
            if self._place.passes + 1 == self.epochs:
                raise Exhausted(self._ending())
            self._place = self._place._replace(passes=self._place.passes + 1, batches=0)
        try:
            self._iterator = iter(self.loader) if self._iterator is None else self._iterator
            given = next(self._iterator)
        except StopIteration:
            self._iterator = None
            return self._require_batches()
        except Exception as error:
            error.add_note(f"It was raised in reading {self.position(self._step)}.")
            raise
        try:
            batch = self._arrays(given)
        except (ValueError, TypeError, RuntimeError) as error:
            advice = "" if self._step else " A loader gives whole batches, such as jb.pad makes."
            raise ValueError(f"In {self.position(self._step)}: {error}{advice}") from None
        self._keep(batch)

    def _keep(self, batch: Any) -> None:
        step, place = self._step, self._place
        place = place.after(batch) if self._digests else place._replace(batches=place.batches + 1)
        self._place = self._places[step] = place
        self._batches[step], self._step = batch, step + 1
        if step <= FIRST_STEPS or not self._trains:
            self.protect(step)
        for kept, old in (self._batches, step - 1), (self._places, step - _PLACES_KEPT):
            if old > FIRST_STEPS:
                kept.pop(old, None)

    def _ending(self) -> str:
        return f"took all {self.epochs} epochs"

    def _require_batches(self) -> None:
        if self._place.batches:
            return
        if not self._step:
            raise ValueError(f"{self._name} is empty: its first pass gave no batch.")
        advice = " For a single pass, give epochs=1." if self._trains else ""
        raise ValueError(
            f"{self._name} gave no batch in pass {self._place.passes + 1}, after {self._step} "
            "batches in all. A generator or an iterator can be read only once. Give a list, or an "
            f"object whose __iter__ starts afresh.{advice}"
        )


class Calls(Reader):
    """A function of a key, as a loader of one pass. It is called once for each step."""

    def __init__(
        self, function: Callable[..., Any], key: Any, arrays: Callable[[Any], Any], digests: bool
    ) -> None:
        keys = (jax.random.fold_in(key, step) for step in itertools.count())
        super().__init__(map(function, keys), arrays, "data", 1, digests, trains=True)

    def look_ahead(self, step: int, deferred: type[BaseException] = Exception) -> None:
        """The function may draw on an iterator, from which nothing must be taken in vain."""

    def position(self, step: int) -> str:
        return f"the batch made for step {step}"

    def _ending(self) -> str:
        return f"the data ran out after {self._step} batches"
