"""A directive's text, to the parsers of both standards."""

import warnings

from offloom.directives import openacc, openmp
from offloom.errors import DirectiveError
from tests.fuzz.parsers import mutators, oracles

warnings.simplefilter("ignore")  # Python's own, of an expression such as `1if x else y`

mutate = mutators.of_text


def check(data):
    for parser in openmp, openacc:
        with oracles.may_refuse(DirectiveError):
            assert parser.parse.__wrapped__(data.decode(errors="surrogateescape")).name in parser.DIRECTIVES
