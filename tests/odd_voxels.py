"""Repeated voxels, and coords at the ends of the integers, through a model and its fused copy."""

import numpy as np
from building import exported, run_original

import companionforge_rewrite as cf
from companionforge_rewrite.comparison import compare


def odd_feeds(feed):
    for name, array in feed.items():
        if array.dtype.kind != "i" or array.ndim != 2:
            continue
        yield f"{name}: repeats", feed | {name: array[np.arange(len(array)) // 2]}
        ends = np.iinfo(array.dtype)
        for column in (0, array.shape[1] - 1):
            top = int(array[:, column].max())
            for step in (-top // 2, 2**20, 2**30 - top - 1, ends.max - top, ends.min):
                for rows in (slice(None), slice(None, None, 2)):
                    moved = array.copy()
                    moved[rows, column] += step
                    yield f"{name}[::{rows.step or 1}, {column}] += {step}", feed | {name: moved}


def outcomes(name):
    """For each input: `same`, `refused` past a recorded limit, `original fails`, or the fault."""
    model, (feed, *_) = exported(name)
    fused, _ = exported(name)
    has_limits = any(layer.limits for layer in cf.optimize(fused).layers)
    session = cf.create_session(fused)
    for change, odd in odd_feeds({value.name: feed[value.name] for value in model.graph.input}):
        try:
            wanted = run_original(model, odd)
        except Exception:
            yield "original fails"
            continue
        try:
            outputs = session.run(None, odd)
        except Exception as error:
            is_allowed = has_limits and isinstance(error, cf.InputError)
            yield "refused" if is_allowed else f"{name}, {change}: {error}"
            continue
        pairs = zip(outputs, wanted, strict=True)
        differences = [compare("output", *pair, 1e-2).difference for pair in pairs]
        yield next((f"{name}, {change}: {text}" for text in differences if text), "same")
