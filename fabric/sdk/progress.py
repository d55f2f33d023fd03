"""The progress bar of `map` and of batch files."""

import sys


def interactive() -> bool:
    """Whether a person is likely to see stderr: on a terminal, or in a notebook."""
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class ProgressBar:
    """Count, rate, time left and failures, on stderr. Plain text, so a notebook needs no widgets."""

    def __init__(self, total: int | None, *, done: int = 0) -> None:
        from tqdm import tqdm  # slow to import, and most programs never show a bar

        self._failed = 0
        self._bar = tqdm(
            total=total, initial=done, unit="job", smoothing=0.05, mininterval=0.1 if interactive() else 10
        )

    def advance(self, *, failed: bool) -> None:
        if failed:
            self._failed += 1
            self._bar.set_postfix_str(f"{self._failed} failed", refresh=False)
        self._bar.update()

    def show(self, *, succeeded: int, failed: int) -> None:
        """For a caller that knows the totals, and not each job's end."""
        self._bar.set_postfix_str(f"{failed} failed" if failed else "", refresh=False)
        self._bar.update(succeeded + failed - self._bar.n)

    def close(self) -> None:
        self._bar.close()
