"""Runs one target under atheris, which never returns. Arguments: TARGET, then libFuzzer's."""

import random
import sys

import atheris

from fuzz import targets
from fuzz.case import Case


def main():
    with atheris.instrument_imports(include=["tailgate", "h11"]):
        target = targets.load(sys.argv.pop(1))
    from fuzz.mutation import mutate  # it imports tailgate, which must be instrumented first

    def mutator(raw, longest, seed):
        rng, case = random.Random(seed), Case.decode(raw)
        if rng.random() < 0.4:
            return atheris.Mutate(raw, longest)
        variant = rng.randrange(256) if rng.random() < 0.1 else case.variant
        return Case(mutate(case.data, rng), variant, rng.randrange(256)).encode()[:longest]

    atheris.Setup(sys.argv, lambda raw: target.check(Case.decode(raw)), custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
