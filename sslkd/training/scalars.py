"""TensorBoard scalars of a training run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sslkd.errors import require_extra

# Takes a scalar's name, its value and the number of finished updates.
WriteScalar = Callable[[str, float, int], None]
_FLUSH_SECONDS = 10


@contextmanager
def open_scalar_writer(directory: Path | None, first_update: int) -> Iterator[WriteScalar]:
    """Yield a function that writes to `directory`, if there is one. Earlier scalars after `first_update` are hidden."""
    if directory is None:
        yield lambda name, value, update: None
        return
    with require_extra("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(directory, purge_step=first_update + 1, flush_secs=_FLUSH_SECONDS) as writer:
        yield writer.add_scalar
