"""`rawkernels profile` and `rawkernels tune`."""

import argparse
from collections.abc import Sequence
from typing import Any

from rawkernels._dtypes import BFLOAT16, FLOAT32
from rawkernels._select import get_backend

from .._api.bert import Bert
from .._api.config import BertConfig
from .._api.heads import HeadName
from .._api.profile import profile, tune
from .._tasks import TASK_NAMES, task_named

_EMBEDDING_HEADS: dict[str, HeadName] = {"embed": None, "train-embed": "embed"}


def add_model_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--model", metavar="FOLDER", help="a folder or hub name, for its sizes (default: BERT-base)"
    )
    command.add_argument(
        "--task",
        choices=[*TASK_NAMES, "train-embed"],
        help="embed is inference, and train-embed trains vectors (default: mlm)",
    )
    command.add_argument("--batch-size", type=int, metavar="N", help="(default: 32 on CUDA, else 4)")
    command.add_argument("--seq-length", type=int, metavar="N", help="(default: 512 on CUDA, else 128)")
    command.add_argument("--backend", metavar="BACKEND", help="(default: the best one present)")
    command.add_argument("--dtype", metavar="TYPE", help="(default: bf16 on a GPU that has it, else fp32)")
    command.add_argument(
        "--fp8", action="store_true", help="train with 8-bit operands in the layers' products"
    )


def add_tuning_arguments(command: argparse.ArgumentParser) -> None:
    add_model_arguments(command)
    instead = command.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", dest="show", help="only print the stored choices")
    instead.add_argument("--pin", nargs=2, metavar=("PRODUCT", "KERNEL"), help="only store this choice")
    instead.add_argument("--unpin", metavar="PRODUCT", help="only return this product to the fixed rule")


def _subject(
    model: str | None = None,
    task: str = "mlm",
    batch_size: int | None = None,
    seq_length: int | None = None,
    backend: str | None = None,
    dtype: object = None,
    fp8: bool = False,
) -> tuple[Bert, int, int]:
    opened, config = (
        get_backend(backend),
        BertConfig(fp8=fp8) if model is None else BertConfig.from_pretrained(model, fp8=fp8),
    )
    cuda = opened.name == "cuda"
    dtype = dtype or (BFLOAT16 if cuda and BFLOAT16 in opened.dtypes else FLOAT32)
    head = _EMBEDDING_HEADS[task] if task in _EMBEDDING_HEADS else task_named(task).head
    if fp8 and head is None:
        raise ValueError("--fp8: got it with --task embed, which is inference; expected a task that trains")
    return (
        Bert(config, head, backend=opened, dtype=dtype).train(head is not None),
        (32 if cuda else 4) if batch_size is None else batch_size,
        min(512 if cuda else 128, config.max_length) if seq_length is None else seq_length,
    )


def run_profile(**options: Any) -> None:
    print(profile(*_subject(**options)))


def run_tune(show: bool = False, pin: Sequence[str] = (), unpin: str | None = None, **options: Any) -> None:
    backend: Any = get_backend(options.get("backend"))
    if not hasattr(backend, "tune"):
        if pin or unpin:
            raise ValueError(
                f"--backend: got {backend.spec}, expected cuda, which alone has a choice of kernels"
            )
        print(f"The {backend.name} back end has one kernel for each product, so there is nothing to choose.")
    elif pin or unpin:
        backend.pin_product(*pin or (unpin, None))
    elif show:
        lines = [f"{product}: {kernel}" for product, kernel in sorted(backend.product_kernels().items())]
        print(
            "\n".join(lines) or "No choices are stored for this GPU, so every product follows the fixed rule."
        )
    else:
        print(tune(*_subject(**options)))
