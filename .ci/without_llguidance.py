"""A pytest plugin for systems that cannot load llguidance: a test that fails for want of it counts as skipped."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if "JSON schemas need llguidance" in str(error):
            pytest.skip("needs llguidance")
        raise
