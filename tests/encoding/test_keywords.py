"""The flat keywords: their types, and the answer to a name that is not one."""

from dataclasses import fields

import pytest

from lm_dataloader.encoding.keywords import ADVICE, ENCODE_KEYWORDS, OPEN_KEYWORDS, options_from
from lm_dataloader.encoding.options import Options


def test_the_typed_keywords_are_the_fields_of_options():
    assert {field.name for field in fields(Options)} == ENCODE_KEYWORDS
    assert not OPEN_KEYWORDS & set(ADVICE)


@pytest.mark.parametrize(
    ("name", "answer"),
    [("jsonkey", "Did you mean 'json_key'"), ("text_key", "is json_key"), ("overwite", "'overwrite'"), ("x", "help")],
)
def test_an_unknown_name_is_answered(name, answer):
    with pytest.raises(TypeError, match=rf"encode\(\) got an unexpected keyword argument '{name}'.*{answer}"):
        options_from("encode", {name: 1}, ["overwrite"])
