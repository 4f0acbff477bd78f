"""Seeded random Python programs, for differential tests of the config evaluator."""

import itertools
import random
import re
import sys
import textwrap
from contextlib import contextmanager

from deltastats.frameworks.config_eval.values import get_unresolved, is_optional

PRELUDE = """\
from copy import deepcopy
import lib
l, m, n = [1, 2], [3, 0, 4], 1
rows = [[2], [1], l]
"""
DICTS = "a, b = {'d': {'v': [1], 'n': 1}, 'v': [2], 'n': 2}, {'d': {'v': [3], 'n': 3}, 'v': [4]}\n"
# Small enough that a loop which doubles a list stops early.
MAX_TRACED_STEPS = 36
VARIABLES = ("a", "b", "l", "m", "n", "rows")
# A context-free grammar. D is a dict, L a list of numbers, R a list of lists, N a number,
# B a condition, I an iterable of lists, S a statement and BLOCK an indented block.
GRAMMAR = {
    "D": "a;b;a;b;a;b;a['d'];b['d'];<D>.copy();deepcopy(<D>);dict(<D>, n=<N>);dict(d=<D>, v=<L>);"
    "{**<D>, 'v': <L>};(<D> | <D>);(<D> if <B> else <D>);<D>.get('d', <D>);<D>.pop('d', <D>);"
    "<D>.setdefault('d', <D>);{k: v for k, v in <D>.items()};lib.identity(<D>);"
    "dict(zip('vw', <R>));[<D>, <D>][<N> % 2];deepcopy([<D>, <D>])[1];(b := <D>)",
    "L": "l;m;l;m;l;m;<D>['v'];<D>['v'];<R>[0];<R>[-1];[<N>, <N>];<L>[:];(<L> + <L>);(<L> * 2);"
    "list(<L>);sorted(<L>);max(<R>);min(<L>, <L>);[*<L>, <N>];[x + <N> for x in <L> if <B>];"
    "(<L> or <L>);(<L> and <L>);list(reversed(<L>));list(range(<N> % 4));<D>.get('w', <L>);"
    "list(x + <N> for x in <L>);[len(k) for k in <D>];<R>.pop();next(iter(<R>));lib.identity(<L>);"
    "(lambda: <L>)();max(<R>, key=lib.mutate);[<N> for x in lib.items];<D>.setdefault('w', <L>)",
    "R": "rows;rows;rows;[<L>, <L>];([<L>] * 2);sorted(<R>);deepcopy(<R>);<R>[::-1];list(<I>);"
    "[<L> for l in <I>];[r for r in <I> if <B>];sum([<R>], [])",
    "I": "<R>;<R>;reversed(<R>);(<L> for r in <R>);(r for r, _ in zip(<R>, <L>));iterator",
    "N": "n;n;0;1;2;len(<L>);len(<D>);<L>[0];sum(<L>);<L>.pop();(<N> + <N>);-<N>;<D>.get('n', 5);"
    "int(<B>);lib.number;(n := <N>);len(f'{<L>}');len(list(pairs));sum(x for x in <L>)",
    "B": "lib.flag();lib.flag();(<N> < <N>);(<N> < <N> < <N>);('w' in <D>);('n' in <D>.keys());"
    "(<L> is <L>);(<L> == <L>);(not <D>);(<B> and <B>);(<B> or <B>);any(<N> for x in <L>);"
    "(<N> in <L>)",
    "S": "a = <D>;b = <D>;l = <L>;m = <L>;n = <N>;rows = <R>;l, m = <L>, <L>;l = <D>['v'] = <L>;"
    "<D>['n'] = <N>;<D>['v'] = <L>;<D>['w'] = <L>;<D>['d'] = <D>;<L>[0] = <N>;<R>[0] = <L>;"
    "<L>[1:] = <L>;del <L>[0];del <D>['n'];l += <L>;l *= 2;<D>['v'] += <L>;<R>[<N> % 2] *= 2;"
    "n += <N>;a |= <D>;<L>.append(<N>);<L>.append(<N>);<L>.extend(<L>);<R>.append(<L>);"
    "<L>.extend(<N> for _ in 'pq');l += (<N> for _ in 'pq');iterator = reversed(<R>);"
    "iterator = reversed(<R>)\n<S>\nrows = [*iterator];"
    "pairs = zip('pq', <L>)\n<S>\nn = len([*pairs]);"
    "<L>.insert(0, <N>);<L>.remove(<N>);<L>.sort();<D>.update(<D>);<D>.update(n=<N>, v=<L>);"
    "<D>.clear();lib.mutate(<L>);lib.retain(<L>);lib.retain(<D>);lib.run();lib.slot = <L>;"
    "lib.retain(lambda: <L>.append(1));iterator = <I>;pairs = zip(<L>, <L>);assert <N> < 99;"
    "l, *rows = <R>;globals()['l'] = <L>;function();break;continue;raise lib.Error(<L>);"
    "if <B>:<BLOCK>;if <B>:<BLOCK>;if <B>:<BLOCK>\nelse:<BLOCK>;for l in <I>:<BLOCK>;"
    "for n, m in enumerate(<R>):<BLOCK>;for key in <D>:<BLOCK>\nelse:<BLOCK>;"
    "for n in lib.items:<BLOCK>;while lib.flag():<BLOCK>;try:<BLOCK>\nexcept Exception:<BLOCK>;"
    "with lib.suppress(<L>):<BLOCK>;def function():<BLOCK>;def function(l=<L>):<BLOCK>;"
    "def function():\n    global l<BLOCK>;@lib.call\ndef function():<BLOCK>;class Holder:<BLOCK>;"
    "match <L>:\n  case [n, *m]:<BLOCK>",
}
RULES = {symbol: alternatives.split(";") for symbol, alternatives in GRAMMAR.items()}
LEAVES = {"D": "ab", "L": "lm", "R": ["rows"], "I": ["rows"], "N": "n12", "B": ["lib.flag()", "n"]}


class Library:
    """The module `lib`, whose behavior the evaluator cannot see and `seed` determines."""

    class Error(Exception):
        pass

    def __init__(self, seed):
        self.random, self.retained, self.slot = random.Random(seed), [], []
        self.number = self.random.randrange(3)
        self.items = [0, 1][: self.number]

    def flag(self):
        return self.random.random() < 0.5

    def identity(self, value):
        return value

    def mutate(self, value):
        if callable(value):
            value()
        elif isinstance(value, dict):
            value["mutated"] = 1
        else:
            value.append(7)
        return 0

    call = mutate

    def retain(self, value):
        self.retained.append(value)

    def run(self):
        for value in [*self.retained, self.slot]:
            self.mutate(value)

    @contextmanager
    def suppress(self, value):
        try:
            yield
        except Exception:
            self.mutate(value)


def expand_symbol(symbol, rng, depth):
    if symbol == "BLOCK":
        statements = [expand_symbol("S", rng, depth + 1) for _ in range(rng.randint(1, 2))]
        return "\n" + textwrap.indent("\n".join(statements), "    ")
    if symbol == "S":
        rule = rng.choice([rule for rule in RULES["S"] if depth < 2 or "BLOCK" not in rule])
    else:
        rule = rng.choice(LEAVES[symbol] if rng.random() < depth / 3 else RULES[symbol])

    def expand_child(match):
        is_operand = symbol == "S" and match[1] not in ("S", "BLOCK")
        return expand_symbol(match[1], rng, 1 if is_operand else depth + (symbol != "S"))

    return re.sub(r"<([A-Z]+)>", expand_child, rule)


class StepLimitExceeded(BaseException):
    pass


def run_in_cpython(text, seed, create_globals=dict):
    """Return the globals after executing `text`, or None if it fails or does not terminate."""
    steps, previous_trace = itertools.count(), sys.gettrace()

    def trace(frame, event, argument):
        if frame.f_code.co_filename != "program":
            return None
        if event == "line" and next(steps) > MAX_TRACED_STEPS:
            raise StepLimitExceeded
        return trace

    variables = create_globals() | {"lib": Library(seed)}
    try:
        code = compile(text.replace("import lib\n", ""), "program", "exec")
        sys.settrace(trace)
        exec(code, variables)
    except (Exception, StepLimitExceeded):
        return None
    finally:
        sys.settrace(previous_trace)
    return variables


def generate_program(seed, prelude=PRELUDE + DICTS, create_globals=dict, statement_count=6):
    """Return a program that CPython executes without an error with `Library(seed)`."""
    rng, text = random.Random(seed), prelude
    for _ in range(statement_count):
        candidate = text + expand_symbol("S", rng, 0) + "\n"
        if run_in_cpython(candidate, seed, create_globals):
            text = candidate
    return text


def count_matching_values(actual, expected, depth=0):
    """Assert that each resolved part of `actual` equals `expected`, and return their number."""
    if get_unresolved(actual) or depth > 6:  # The depth limit ends a circular reference.
        return 0
    if isinstance(actual, dict):
        keys = [key for key in actual if key in expected or not is_optional(actual[key])]
        if not any(map(is_optional, actual.values())):
            assert keys == list(expected)
        assert set(keys) == set(expected)
        pairs = [(actual[key], expected[key]) for key in keys]
    elif isinstance(actual, list | tuple):
        assert isinstance(actual, list) == isinstance(expected, list)
        pairs = list(zip(actual, expected, strict=True))
    else:
        assert (type(actual), actual) == (type(expected), expected)
        pairs = []
    return 1 + sum(count_matching_values(*pair, depth + 1) for pair in pairs)
