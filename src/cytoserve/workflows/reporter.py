"""How a workflow tells its caller what it is doing."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ProgressCallback = Callable[[int, int], None]
"""Called with the number of finished steps and the total."""

logger = logging.getLogger("cytoserve")


class Reporter:
    """Sends a workflow's messages to the `cytoserve` logger. The command line overrides it to print them."""

    def report_notice(self, text: str) -> None:
        """Report how the input was interpreted."""
        logger.info("%s", text)

    def report_warning(self, text: str) -> None:
        """Report something that can make the result misleading."""
        logger.warning("%s", text)

    @contextmanager
    def track_progress(self, description: str) -> Iterator[ProgressCallback]:
        """Yield the callback of one long operation."""
        yield lambda finished, total: logger.debug("%s: %d of %d", description, finished, total)
