import pytest


def pytest_itemcollected(item):
    """These tests audit operators that lack most rules. test_refusals.py tests the warning."""
    item.add_marker(pytest.mark.filterwarnings("ignore::opwright.AuditWarning"), append=False)
