"""Accepting a DataLoader only where its batches are known to hold each row once, unweighted."""

import copy
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils import data

from dagnorm._common.errors import DagnormError


def safe_loader(source: Any, batch_size: int) -> data.DataLoader[Any]:
    """Return a loader of all the rows of a loader or a dataset. The user's is left as it was."""
    given = source if isinstance(source, data.DataLoader) else data.DataLoader(source, batch_size)
    loader = copy.copy(given)
    loader._iterator = None  # Persistent workers belong to the user's loader.
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    problem = _dataset_problem(loader.dataset)
    if not isinstance(loader.dataset, data.IterableDataset):
        rows = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        problem = problem or _sampler_problem(sampler, rows)
    else:
        # Each worker replays the whole stream unless the dataset divides it, which cannot be seen.
        loader.num_workers = min(loader.num_workers, 1)
    if problem:
        raise DagnormError(
            f"This DataLoader {problem}, so its rows may not be independent draws and a "
            "certificate would be void. Pass one that visits each row once: "
            "DataLoader(dataset, batch_size), with a Subset for a part of the rows."
        )
    if type(sampler) is data.BatchSampler and sampler.drop_last:  # The last rows count too.
        whole = data.BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader).update({name: whole, "drop_last": False})  # A loader forbids assignment.
    return loader


def _dataset_problem(dataset: data.Dataset[Any]) -> str | None:
    """Say how a dataset repeats rows, in words that follow "This DataLoader", or return None."""
    if isinstance(dataset, data.ChainDataset) and isinstance(dataset.datasets, Sized):
        parts = list(dataset.datasets)
        if len(set(map(id, parts))) < len(parts):
            return "joins a dataset to itself"
        return next(filter(None, map(_dataset_problem, parts)), None)
    if isinstance(dataset, data.Subset | data.ConcatDataset):
        rows = np.sort(_row_numbers(dataset, {}))
        if (rows[1:] == rows[:-1]).any():
            joined = isinstance(dataset, data.ConcatDataset)
            return "joins a dataset to itself" if joined else "reads a Subset that has a row twice"
    return None


def _row_numbers(dataset: Any, numbered: dict[int, NDArray[Any]]) -> NDArray[Any]:
    """Number the rows of the datasets underneath, and follow them through subsets and joins."""
    if isinstance(dataset, data.ConcatDataset):
        return np.concatenate([_row_numbers(part, numbered) for part in dataset.datasets])
    if isinstance(dataset, data.Subset) and isinstance(dataset.dataset, Sized):
        positions, rows = np.asarray(dataset.indices), len(dataset.dataset)
        if positions.dtype.kind in "iu" and ((-rows <= positions) & (positions < rows)).all():
            return _row_numbers(dataset.dataset, numbered)[positions.ravel()]
    if id(dataset) not in numbered:
        numbered[id(dataset)] = sum(map(len, numbered.values())) + np.arange(len(dataset))
    return numbered[id(dataset)]


def _sampler_problem(sampler: Any, rows: int | None) -> str | None:
    """Say how a sampler repeats, weights or picks rows, or return None.

    torch's own classes are judged by their settings. Any other, or a subclass, is run once.
    """
    kind = type(sampler)
    if kind is data.BatchSampler:
        return _sampler_problem(sampler.sampler, rows)
    if kind is data.SequentialSampler:
        return None
    if kind is data.RandomSampler:
        if sampler.replacement:
            return "samples with replacement"
        again = len(sampler) > len(sampler.data_source)
        return "passes over its rows more than once" if again else None
    if kind is data.DistributedSampler:
        padded = sampler.total_size > len(sampler.dataset)
        return "pads its shards with repeats (set the sampler's drop_last)" if padded else None
    if isinstance(sampler, data.WeightedRandomSampler):
        return "weights its rows"
    if isinstance(sampler, Iterator):
        return "has a sampler that cannot be looked at without using it up"
    listed = sampler.indices if kind is data.SubsetRandomSampler else sampler
    visited = _count_rows(listed, rows)
    if visited is None:
        return "visits a row twice"
    if visited != rows and not isinstance(listed, list | tuple | range | np.ndarray | Tensor):
        return f"has a {kind.__name__} that leaves rows out by a rule of its own"
    return None


def _count_rows(indices: Iterable[Any], rows: int | None) -> int | None:
    """Count the rows that positions or keys, or batches of them, name. None if any comes twice."""
    seen = set()
    for item in indices:
        for index in [item] if isinstance(item, tuple) else np.ravel(item).tolist():
            row = index + rows if rows and isinstance(index, int) and index < 0 else index
            if row in seen:
                return None
            seen.add(row)
    return len(seen)
