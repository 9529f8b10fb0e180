"""Builds a table in a test from the keywords of `TableSpec` and `ModelNeeds` together."""

from ebmjax.data import building, sequences
from ebmjax.data.spec import ModelNeeds, TableSpec
from ebmjax.io.files import read_sequences


def build_table(sheet, **keywords):
    spec = TableSpec.from_keywords(keywords)
    needs = ModelNeeds(**{name: value for name, value in keywords.items() if name not in vars(spec)})
    return building.build_table(sheet, spec, needs)


def build_sequences(data, id=None, time=None, **keywords):
    return sequences.build_sequences(read_sequences(data), TableSpec(**keywords), id, time)
