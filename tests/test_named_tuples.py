"""probelink's `NamedTuple` behaves like that of `typing`."""

import pickle
import typing

import pytest

from probelink.formats.xray_map import Sled
from probelink.named_tuples import NamedTuple, create_named_tuples

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("base", [NamedTuple, typing.NamedTuple], ids=["probelink", "typing"])
def test_a_class_has_fields_defaults_and_methods(base):
    class Span(base):
        """A range of bytes."""

        start: int
        size: int = 1

        @property
        def end(self):
            return self.start + self.size

    span = Span(4)
    assert (span, span.end, span._replace(size=3).end) == ((4, 1), 5, 7)
    assert (repr(span), Span.__doc__) == ("Span(start=4, size=1)", "A range of bytes.")
    assert (Span._fields, Span._field_defaults) == (("start", "size"), {"size": 1})
    assert typing.get_type_hints(Span) == {"start": int, "size": int}
    with pytest.raises(AttributeError):
        span.other = 1


def test_created_tuples_have_their_type_after_pickling():
    sleds = pickle.loads(pickle.dumps(create_named_tuples(Sled, [(1, 16, 8, 0, True, 2)])))
    assert [(type(sled), sled.function) for sled in sleds] == [(Sled, 8)]
