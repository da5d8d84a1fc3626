import pytest
from hypothesis import settings
from kernels import backends

from companionforge_rewrite.runtime import BACKENDS

INTERPRETED_EXAMPLES = 10


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Makes `backends.run` use each back end in turn."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "current", request.param)
        yield request.param


@pytest.fixture(autouse=True)
def _few_examples_when_interpreted(request, monkeypatch):
    name, test = "_hypothesis_internal_use_settings", request.function
    is_property = hasattr(test, name) and "backend" in request.fixturenames
    if is_property and request.getfixturevalue("backend") == "triton" and backends.is_interpreted():
        fewer = settings(getattr(test, name), max_examples=INTERPRETED_EXAMPLES)
        # Hypothesis's plugin goes back to the second name's settings for each parameter.
        for key in (name, "_hypothesis_internal_unwrapped_settings"):
            monkeypatch.setitem(vars(test), key, fewer)
