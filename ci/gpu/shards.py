"""A pytest plugin that gives each of several processes its part of the tests, without pytest-xdist."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--shard", default="0/1", metavar="K/N", help="run every Nth test, from the Kth on")
    parser.addoption("--sample", action="store_true", help="run only the first case of each op test")


@pytest.hookimpl(trylast=True)  # after every other filter
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    if config.getoption("--sample"):
        firsts: dict[str, pytest.Function] = {}
        for item in items:
            if "check" in item.fixturenames:
                firsts.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = firsts.values()
    shard, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = items[shard::shards]
