"""A run's records as TensorBoard's event files."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from .._core.messages import InputError
from .history import Record


def summary_writer() -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise InputError('--tensorboard needs the extra of that name: pip install ".[tensorboard]"') from None
    return SummaryWriter


@contextmanager
def writing_events(folder: Path, steps_done: int) -> Iterator[Callable[[Record], None]]:
    """TensorBoard hides what an earlier file says after step `steps_done`."""
    # Its name is absolute, or one such as "s3:x" would be taken for a service's.
    writer = summary_writer()(str(folder.resolve()), purge_step=steps_done + 1, flush_secs=10)

    def write(record: Record) -> None:
        step = record.pop("step")
        for name, value in record.items():
            writer.add_scalar(
                name.replace("_", "/", 1) if name.startswith("eval_") else f"train/{name}", value, step
            )

    with closing(writer):
        yield write
