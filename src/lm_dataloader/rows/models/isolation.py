"""Tries a model on a few tokens, to find a layout of isolated batches in which its documents cannot see each other.

Attention layers take the boundaries from `position_ids` or from cumulative lengths, recurrent and convolutional ones
from `seq_idx`, and some from nothing. Which a model heeds depends on its family, its kernels and the release of its
library, so it is run rather than looked up.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...errors import first_line
from ...util.ranges import Tokens, bounds
from ...util.reports import log
from ..formats import Batch, Convert, Format, hf
from ..rows import Rows, Sequences

_TOKEN_FIELDS = ("input_ids", "labels", "shift_labels", "position_ids", "seq_idx", "image_mask")
_LENGTH_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_PROBE_LENGTH = 48
_ROUNDING = 1e-5  # In standard deviations of a model's output.


@dataclass(frozen=True)
class ModelFormat:
    """The `hf` format as one model needs it: perhaps as one flat row, and without the fields that it cannot take."""

    flat: bool = False
    without: tuple[str, ...] = ()

    def __call__(self, rows: Rows, padded: bool, convert: Convert) -> Batch:
        batch = hf(rows, padded, convert)
        for name in self.without:
            batch.pop(name, None)
        if self.flat:
            batch.update({name: batch[name].reshape(1, -1) for name in _TOKEN_FIELDS if name in batch})
        return batch


# In order of preference.
_FORMATS = [
    ModelFormat(flat, without)
    for without in ((), ("seq_idx",), ("seq_idx", *_LENGTH_FIELDS), ("seq_idx", *_LENGTH_FIELDS, "use_cache"))
    for flat in (False, True)
]


def format_for(model: torch.nn.Module, seq_length: int, vocab_size: int | None) -> ModelFormat:
    """The first format in which `model` keeps documents apart. Its weights, mode and random state are untouched.

    A sharded model communicates as it runs, so every rank must call this at the same point.
    """
    model = _unwrapped(model)
    vocab_size = min(filter(None, (_vocab_size(model), vocab_size)), default=64)
    rows = _probe_rows(min(max(seq_length, 8), _PROBE_LENGTH), vocab_size)
    leaks, errors = False, []
    with _without_zero_weights(model), _undisturbed(model):
        for format in _FORMATS:
            if leaks and format.without:  # It ran with more fields, and fewer cannot tell it more.
                break
            try:
                isolates = _isolates(model, format, rows)
            except Exception as error:  # A model can refuse its arguments in any way.
                errors.append(error)
                continue
            if isolates:
                _check_positions(model, format, rows)
                return format
            leaks = True
    remedy = "Give each document its own row, with mode='pad' on the dataset and pad_to='longest' on the Loader."
    name = type(model).__name__
    problem = (
        f"In {name}, the documents of a packed row would see each other" if leaks else f"{name} cannot run packed rows"
    )
    # Often the model says what it lacks, such as a kernel.
    reason = f" (given their boundaries, it raised: {first_line(errors[0])})" if errors else ""
    raise ValueError(f"{problem}{reason}. {remedy}") from (errors[0] if errors else None)


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """DDP and `torch.compile` change no output. Calling them would wait for other ranks, or compile the probe."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a PyTorch module, not {type(model).__name__}.")
    if isinstance(model, torch.nn.DataParallel):
        raise ValueError(
            "DataParallel would cut the documents' boundaries apart. Use torchrun, for a process on each GPU."
        )
    if any(parameter.is_meta for parameter in model.parameters()) and not hasattr(model, "hf_device_map"):
        raise ValueError("The model has no weights yet, so it cannot be tried. Give it to the Loader once it has them.")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


@contextmanager
def _undisturbed(model: torch.nn.Module) -> Iterator[None]:
    """Run `model` with no dropout and no gradients, and leave it as it was."""
    modes = {module: module.training for module in model.modules()}
    device = _device(model)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):  # For layers compiled in place.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module in modes:  # `eval()` would run overrides, some of which merge LoRA weights.
                module.training = False
            yield
        finally:
            for module, training in modes.items():
                module.training = training
                if callable(reshard := getattr(module, "reshard", None)):  # FSDP2 leaves that to the backward pass.
                    reshard()


@contextmanager
def _without_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """A layer whose weights start at zero shows no leak until it is trained, so for now they hold noise."""
    for module in model.modules():
        if callable(reshard := getattr(module, "reshard", None)):  # Change FSDP2's shards, and not a gathered copy.
            reshard()
    # FSDP1 keeps gathered copies that nothing would put back.
    weights = [weight for weight in model.parameters() if not getattr(weight, "_fsdp_flattened", False)]
    parts = [getattr(weight.data, "_local_tensor", weight.data) for weight in weights if weight.requires_grad]
    zeros = [part for part in parts if not part.is_meta and not part.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for part in zeros:
            part.copy_(0.02 * torch.randn(part.shape, generator=generator, device="cpu"))
        yield
    finally:
        for part in zeros:
            part.zero_()


def _device(model: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def _vocab_size(model: torch.nn.Module) -> int | None:
    """The rows of the largest embedding, if the config does not say."""
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
    sizes = (module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding))
    return getattr(config, "vocab_size", None) or max(sizes, default=None)


def _probe_rows(length: int, vocab_size: int) -> Rows:
    """Two rows of three documents. Their ids are from the middle of the vocabulary, where no special token is."""
    tokens = np.random.default_rng(0).integers(vocab_size // 8, vocab_size // 2 + 1, (2, length + 1))
    first, last = length // 3 + 1, length // 4
    sizes = np.array([first, length - first - last, last] * 2)
    return Rows.of(tokens, Sequences(sizes, edges=np.array([0, 3, 6])))


def _isolates(model: torch.nn.Module, format: Format, rows: Rows) -> bool:
    """Change each row's first document, and watch the one after it. An isolated model gives the very same numbers."""
    second = _second_document(rows)

    def after(first_documents: Tokens) -> torch.Tensor:
        tokens = rows.tokens.copy()
        tokens[:, : second.start] = first_documents[:, : second.start]
        return _outputs(model, format, Rows.of(tokens, rows.sequences))[:, second]

    plain = after(rows.tokens)
    change = _changes(plain, after(rows.tokens + 1)).max()
    if change <= _ROUNDING:
        return True
    # Some kernels add in a random order, and so round differently in each run.
    tolerance = max(4 * _changes(plain, after(rows.tokens)).max(), _ROUNDING)
    if _has_experts(model) and change <= 16 * _precision(model):
        # Rounding depends on how many tokens each expert gets. Swapping the rows' first documents keeps those counts.
        change = _changes(plain, after(rows.tokens[::-1])).max()
    return bool(change <= tolerance)


def _second_document(rows: Rows) -> slice:
    _, start, end = bounds(rows.sequence_lengths()[:2]).tolist()
    return slice(start, end)


def _has_experts(model: torch.nn.Module) -> bool:
    return any(
        "expert" in name.lower() or "moe" in type(module).__name__.lower() for name, module in model.named_modules()
    )


def _outputs(model: torch.nn.Module, format: Format, rows: Rows) -> torch.Tensor:
    """What the model gives for each token, as `[rows, length, features]`."""
    batch = format(rows, False, torch.from_numpy).to(_device(model))
    del batch["labels"]
    batch.pop("shift_labels", None)
    output: Any = model(**batch)
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output["logits"] if "logits" in output else list(output.values())
    output = output[0] if isinstance(output, tuple | list) else output
    if not isinstance(output, torch.Tensor) or output.shape[:2] != batch["input_ids"].shape:
        raise TypeError("it gives no output for each token")
    # Some models give -inf for the ids that they must never predict.
    return output.float().reshape(*rows.inputs.shape, -1).nan_to_num(torch.nan, 0.0, 0.0)


def _changes(before: torch.Tensor, after: torch.Tensor) -> NDArray[np.float32]:
    """How far each token's output moved, in standard deviations of the output."""
    return ((before - after).square().mean(dim=-1).sqrt() / before.std()).cpu().numpy()


def _precision(model: torch.nn.Module) -> float:
    types = {weight.dtype for weight in model.parameters()} & {torch.float16, torch.bfloat16}
    if torch.is_autocast_enabled(kind := _device(model).type):
        types.add(torch.get_autocast_dtype(kind))
    return max(torch.finfo(dtype).eps for dtype in (torch.float32, *types))


def _check_positions(model: torch.nn.Module, format: ModelFormat, rows: Rows) -> None:
    """A model may keep documents apart and still count positions in its own way: RoBERTa's start after its pad id."""
    second = _second_document(rows)
    tokens = rows.tokens[:, second.start : second.stop + 1]
    alone = _outputs(model, ModelFormat(), Rows.of(tokens))
    if np.median(_changes(alone, _outputs(model, format, rows)[:, second])) > max(32 * _precision(model), 0.01):
        log.warning(
            "%s keeps packed documents apart, but gives them other outputs than it gives them alone. For a pretrained"
            " model, use mode='pad'.",
            type(model).__name__,
        )
