"""What a test does when the machine lacks something that it needs."""

import os

import pytest


def give_up(reason):
    """CI installs everything, so a skip there would hide a broken install."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
