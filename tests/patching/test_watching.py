"""On several ranks, a padded call is first only watched, since no rank can start it again alone."""

import pytest
from patching.compare import patched_copy
from patching.ragged import assert_steps_alike, padded
from patching.test_unpadding import BY_TOKEN, READING, Calling, custom, is_unpadded
from torch import nn

from tigon.patching.batch import calls

pytestmark = [pytest.mark.usefixtures("pytorch_path"), pytest.mark.filterwarnings("ignore:Tigon builds")]


@pytest.fixture(autouse=True)
def sharded(monkeypatch):
    monkeypatch.setattr(calls, "may_communicate", lambda model: True)


@pytest.mark.parametrize("name", BY_TOKEN | READING)
def test_the_first_call_shows_whether_later_ones_may_drop_their_padding(name):
    plain, attempts = custom((BY_TOKEN | READING)[name]), []
    plain.model.embed_tokens = nn.Sequential(plain.model.embed_tokens, nn.Identity())
    patched = patched_copy(plain)
    patched.model.embed_tokens[1] = Calling(lambda x: attempts.append(1) or x)
    for call in range(2):
        plain.kept = None
        assert_steps_alike(patched, plain, padded())
        assert is_unpadded(patched) == (call > 0 and name in BY_TOKEN)
    assert len(attempts) == 2


def test_a_read_that_the_first_call_did_not_show_is_an_error():
    patched = patched_copy(custom(BY_TOKEN["a scale"]))
    patched(**padded())
    patched.own = READING["a mean"]
    with pytest.raises(RuntimeError, match="Later calls keep their padding"):
        patched(**padded())
    assert_steps_alike(patched, custom(READING["a mean"]), padded())
