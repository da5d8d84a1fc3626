"""`run`: a model, fused or not, from a file of inputs to a file of outputs."""

from __future__ import annotations

import contextlib
from pathlib import Path

from companionforge_rewrite import files
from companionforge_rewrite.errors import ModelError
from companionforge_rewrite.runtime import BackendName
from companionforge_rewrite.verification import feeds
from companionforge_rewrite.verification.models import Model
from companionforge_rewrite.verification.runners import ChildProcess
from companionforge_rewrite.verification.worker import Arrays


def run_file(path: Path, inputs: Path, target: Path | None, backend: BackendName) -> Arrays:
    with contextlib.closing(ChildProcess()) as child:
        model = Model(path, child, backend)
        if model.fused_nodes or model.functions_with_fused_nodes():
            model = model.using(backend, as_written=False)
        else:
            model = model.using(None, threads=1, as_written=False)  # its ScatterND races on more
        if target is not None and target.suffix != ".npz":  # so that no slip overwrites a model
            raise ModelError(f"the output's name must end in .npz, unlike {target}")
        case = feeds.read_one(inputs, model.graph)
        if target is not None:
            files.check_apart(target, model.path, Path(case.label))
        outputs = model.run(case.feed)
    if target is not None:
        feeds.write_npz(target, outputs)
    return outputs
