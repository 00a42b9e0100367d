"""Checking that an input is refused with a message that names the right things."""

from contextlib import contextmanager

import pytest

from autoseg.errors import InputError


@contextmanager
def refused(*named):
    with pytest.raises(InputError) as caught:
        yield
    missing = [text for text in map(str, named) if text not in str(caught.value)]
    assert not missing, f"{missing} not in: {caught.value}"
