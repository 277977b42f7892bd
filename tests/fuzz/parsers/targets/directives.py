"""A directive's text, to the parsers of both standards."""

import warnings

from offloom.directives import openacc, openmp
from offloom.errors import DirectiveError
from tests.fuzz.parsers import mutators, oracles

warnings.simplefilter("ignore")  # Python's own, of an expression such as `1if x else y`

_TAKES = [
    (name, sorted(takes)) for each in (openmp, openacc) for name, takes in each.DIRECTIVES.items() if takes
]
_ARGUMENTS = (
    *(
        "",
        "",
        "(a)",
        "(a)",
        "(2)",
        "(a, b.c[1:n])",
        "(*, 8)",
        "(none)",
        "(teams)",
        "(+: a)",
        "(max: a)",
        "(in: a)",
    ),
    *("(static, 4)", "(dynamic: 2)", "(always, to: a)", "(tofrom: scalar)", "(parallel: n > 1)", "(num: 4)"),
)


def mutate(data, max_size, random):
    """One time in four, a directive with clauses that it takes, which bytes alone seldom make."""
    if random.randrange(4):
        return mutators.of_text(data, max_size, random)
    name, takes = random.choice(_TAKES)
    clauses = random.choices(takes, k=random.randint(1, 3))
    return " ".join([name, *(each + random.choice(_ARGUMENTS) for each in clauses)]).encode()


def check(data):
    for parser in openmp, openacc:
        with oracles.may_refuse(DirectiveError):
            assert parser.parse.__wrapped__(data.decode(errors="surrogateescape")).name in parser.DIRECTIVES
