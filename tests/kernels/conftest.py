import pytest
from kernels import backends

from companionforge_rewrite.runtime import BACKENDS


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    """Makes `backends.run` use each back end in turn."""
    if request.param == "triton":
        pytest.importorskip("triton")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backends, "current", request.param)
        yield request.param
