"""Refusing a DataLoader whose batches are not the independent rows that they seem to be."""

from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import numpy as np
from torch.utils import data

from dagnorm.errors import DagnormError


def check_loader(loader: data.DataLoader[Any]) -> tuple[str, ...]:
    """Raise if the loader repeats or reweights rows. Return remarks on any that it leaves out."""
    batches: Any = loader.batch_sampler
    plain = batches is None or type(batches) is data.BatchSampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
    fault = _dataset_fault(loader.dataset)
    if isinstance(loader.dataset, Sized) and not isinstance(loader.dataset, data.IterableDataset):
        fault = fault or _sampler_fault(sampler, len(loader.dataset))
        fault = fault or (None if plain else _sampler_fault(batches, len(loader.dataset)))
    if fault:
        raise DagnormError(
            f"This DataLoader {fault}, so its rows are not independent draws and a certificate "
            "would be void. Pass one that visits each row once: DataLoader(dataset, batch_size)."
        )
    if plain and getattr(batches, "drop_last", False):
        whole = isinstance(sampler, Sized) and len(sampler) % batches.batch_size == 0
        return () if whole else ("The DataLoader drops a last, short batch, which is not counted.",)
    return ()


def _dataset_fault(dataset: Any) -> str | None:
    if isinstance(dataset, data.Subset):
        if not isinstance(dataset.indices, range) and _repeats(dataset.indices, dataset.dataset):
            return "reads a Subset that lists a row twice"
        return _dataset_fault(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset | data.ChainDataset):
        parts = list(dataset.datasets) if isinstance(dataset.datasets, Sized) else []
        if len(set(map(id, parts))) < len(parts):
            return "joins a dataset to itself"
        return next(filter(None, map(_dataset_fault, parts)), None)
    return None


def _sampler_fault(sampler: Any, rows: int) -> str | None:
    if isinstance(sampler, data.WeightedRandomSampler):
        return "weights its rows"
    if isinstance(sampler, data.RandomSampler):
        if sampler.replacement:
            return "samples with replacement"
        return "passes over its rows more than once" if len(sampler) > rows else None
    if isinstance(sampler, data.DistributedSampler):
        padded = sampler.total_size > rows
        return (
            "pads its shards with repeated rows (set the sampler's drop_last)" if padded else None
        )
    if isinstance(sampler, data.SequentialSampler | Iterator):  # Looking would use an iterator up.
        return None
    return "visits a row twice" if _repeats(sampler, range(rows)) else None


def _repeats(indices: Iterable[Any], rows: Any) -> bool:
    """Whether positions, or batches of positions, name any of the rows twice."""
    if not isinstance(rows, Sized):
        return False
    seen = bytearray(len(rows))
    for index in chain.from_iterable(np.ravel(item).tolist() for item in indices):
        if not isinstance(index, int) or not -len(seen) <= index < len(seen):
            return False  # These are keys of the dataset's own, not positions.
        if seen[index]:
            return True
        seen[index] = True
    return False
