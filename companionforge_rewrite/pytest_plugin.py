"""The `assert_same_graph` fixture and `--update-graphs`. pytest finds this by an entry point."""

import functools
from collections.abc import Callable

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("companionforge-rewrite").addoption(
        "--update-graphs", action="store_true", help="write the baselines of assert_same_graph anew"
    )


@pytest.fixture
def assert_same_graph(pytestconfig: pytest.Config) -> Callable[..., None]:
    """`assert_same_graph(model, baseline, ...)` fails if the two differ, and shows how."""
    from companionforge_rewrite import diffing

    update = pytestconfig.getoption("--update-graphs")
    return functools.partial(diffing.assert_same_graph, update=update)
