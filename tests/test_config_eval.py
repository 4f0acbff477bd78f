"""Each value that the config evaluator resolves is CPython's; any other is unresolved."""

import tracemalloc

import pytest
from program_generator import VARIABLES, count_matching_values, generate_program, run_in_cpython

from deltastats import InputError
from deltastats.frameworks.config_eval import values
from deltastats.frameworks.config_eval.statements import (
    EvaluatorHooks,
    evaluate_module,
    parse_source,
)
from deltastats.frameworks.config_eval.values import (
    Budget,
    TrackedDict,
    UnresolvedValueError,
    require_resolved,
    to_builtin,
)


def evaluate_source(text):
    hooks = EvaluatorHooks(lambda module, level: TrackedDict(), lambda definition: None)
    return evaluate_module(parse_source(text), "c.py", {}, Budget(), hooks)


def evaluate_x(text):
    return to_builtin(require_resolved(evaluate_source(text))["x"], Budget())


@pytest.mark.parametrize(
    "text",
    [
        "x = [2**3, 2**-1, 7 // 2, 7 % 4, 1 / 4, 2 - 3 * -4, 'a' + 'b', [1] * 2, 2 * (1,), not 0]",
        "x = [(a, b) for a in range(1, 9, 3) for b in 'pq' if a > 1 if b != 'q']",
        "a = 5\nx = [a for a in (1, 2)] + [a]",
        "x = {k: v for k, v in zip('ab', reversed([1, 2]))}, tuple(n for n in [3])",
        "a = {'p': 1}\nx = [dict(a, q=2), {**a, 'p': 3}, dict(**a), a | {'r': 0}, dict([(1, 2)])]",
        "a = [1, 2, 3]\nx = [*a[1:], a[-1], a[::2], len(a), max(a), min(*a), sum(a), list(a)]",
        "x = [1 < 2 <= 2, 1 == 2, 2 >= 3, 1 in [1], 'a' not in {'a': 0}, [] is not None]",
        "x = [0 or 2, 1 and 0, 3 if 1 else 4, 3 if [] else 4, (y := 5) + y]",
        "x = [int('3'), float(2), round(2.55, 1), round(2.6), abs(-1), str(4), sorted([2, 1])]",
        "x = [f'c{1:02d}{2.5}', 'a b'.split(), ','.join('ab').upper(), 'ab'.replace('a', '')]",
        "import math, os.path as osp\nx = math.ceil(math.sqrt(5)), osp.join('a', 'b')",
        "x = [1]\ny = x\ny += [2]\ny.append(3)\nx.insert(0, 4)\nx.pop(1)\nx.remove(3)",
        "x = [1, 2, 3]\nx[1:] = (8, 9, 10)\ndel x[0]",
        "x = {'a': {'b': 1}}\nx.update(a={'c': 2})\nx.setdefault('d', []).append(x.get('e', 6))",
        "x = {'a': 1, 'b': 2, 'c': [0]}\ndel x['a']\nx['b'] *= 3\nx |= {'d': x.pop('c')}",
        "from copy import deepcopy\nx = [{}]\ndeepcopy(x)[0]['a'] = 1\nx.copy()[0]['b'] = 2",
        "x = []\nfor i, (a, b) in enumerate({1: 2, 3: 4}.items(), 7):\n    x.append(i + a * b)",
        "x = []\nfor n in range(9):\n    if n == 1: continue\n    elif n == 3: break\n    x += [n]",
        "from copy import deepcopy\nc = {}\nx = deepcopy([c, c])\nx[0]['a'] = 1",
        "x = [1, 2]\ny = x\ny *= 2",
        "y = {'a': 1}\nkeys = y.keys()\ny['b'] = 2\nx = tuple(keys)",
        "x = []\nx.extend(n for n in [1])\nx += (n for n in [2])\nx += reversed(x[:])",
        "x = sorted((1 / n for n in (2, 1)), reverse=True)",
        "x = [[2], [1]]\nsorted(x)[0].append(3)\nmax(x).append(4)",
        "x = [1, 2]\nfor i, n in enumerate(x):\n    x[-1] += n",
        "x = {'a': 1}\nfor k, v in x.items():\n    x[k] = v * 2\nelse:\n    x['b'] = len(x.keys())",
        "x = [0]\n1 > 2 > x.pop()\nassert x.append(1) is None",
        "a, x = (n * 2 for n in range(2))\nx = ','.join(str(n) for n in [a, x])",
        "a, (x, b) = c = 1, [2, 3]\nx: int = x + c[0]\nassert x\nprint(x)",
    ],
)
def test_supported_code_matches_cpython(text):
    exec(text, expected := {})
    assert repr(evaluate_x(text)) == repr(expected["x"])


PRELUDE = "import lib\nx = {'a': [1], 'b': {'c': 2}}\nother = {'d': [3]}\n"


@pytest.mark.parametrize(
    "code",
    [
        "other = lib.load('file')",
        "other['d'] = lib.now().strftime('%d')",
        "lib.change(other, x['b']['c'])",
        "if lib.flag:\n    other['d'].append(1)",
        "try:\n    import more\nexcept ImportError:\n    other = None",
        "def change():\n    x.clear()",
        "with open('file') as file:\n    other = file.read()",
        "other = '{} %s'.format(x) % x['a'], {1, 2}, len(x), f'{x!r}'\nprint(x)",
        "other = [x['a'][0] * n for n in lib.sizes]",
        "other = other['absent']",
        "other = [lib.f(n) for n in x['a'] if lib.flag], set(str(n) for n in x['a'])",
        "y, x = x, 0\nwith open('file') as file:\n    x = y",
        "def build(x):\n    return [x]\nother = build(3)",
        "if lib.flag:\n    root = 'a'\nelse:\n    root = 'b'\nother.update(dict(root=root))",
        "y = dict(x)\nif lib.flag:\n    y['e'] = 1\nx = dict(a=y['a'], b=dict(y)['b'])",
    ],
)
def test_unrelated_code_leaves_a_value_resolved(code):
    assert evaluate_x(PRELUDE + code) == {"a": [1], "b": {"c": 2}}


@pytest.mark.parametrize(
    "code",
    [
        "x['b']['c'] = lib.size",
        "lib.change(x['a'])",
        "lib.change(**{'to': [x]})",
        "x['a'].sort()",
        "x[lib.key] = 0",
        "x.update(lib.more)",
        "x['a'] += lib.more",
        "if lib.flag:\n    x = 1",
        "if lib.flag:\n    del x['a']",
        "lib.flag and x.clear()",
        "y = x if lib.flag else other\ny['a'] = 0",
        "y = x\nif lib.flag:\n    y = other\ny['a'] = 0",
        "for key in lib.keys:\n    x[key].clear()",
        "[x['a'].append(n) for n in [1, 2] if lib.flag]",
        "for n in [1, 2]:\n    if lib.flag:\n        break\n    x['a'].append(n)",
        "y = [other, x]\nn = 0\nwhile lib.more():\n    y[n]['e'] = 1\n    n += 1",
        "def change():\n    x.clear()\ndef call():\n    change()\ncall()",
        "def change():\n    global x\n    x = 1\nchange()",
        "lib.later(lambda: x.clear())",
        "class Change:\n    x.clear()",
        "clear = x.clear\nclear()",
        "exec('x = 1')",
        "y = [1]\nlazy = (n for n in y)\ny.append(2)\nx = list(lazy)",
        "pairs = zip([1], [2])\nlist(pairs)\nx = list(pairs)",
        "x = [0]\nx.extend(len(x) for n in 'ab')",
        "pairs = zip('a', 'b')\nlib.f(lambda: list(pairs))\nx = list(pairs)",
        "@lib.call\ndef change():\n    x.clear()",
        "with lib.suppress():\n    lib.fail()\n    x = 1",
        "lib.later(lambda: x.clear())\nx = {'a': 1}\nlib.run()",
        "y = x[lib.key]\nx = x.pop('a')\ny.clear()",
        "if lib.flag:\n    other['e'] = 1\nx = len(other)",
        "class Sink:\n    def __add__(self, y):\n        y.clear()\nSink() + x",
        "lib.change(globals())",
        "match lib.kind:\n    case 1:\n        x = 1",
    ],
)
def test_code_that_may_mutate_a_value_invalidates_it(code):
    with pytest.raises(UnresolvedValueError) as error:
        evaluate_x(PRELUDE + code)
    assert error.value.reason.endswith("of c.py needs Python")


@pytest.mark.parametrize("first_seed", range(0, 1000, 500))
def test_generated_programs_match_cpython(first_seed):
    resolved_count = 0
    for seed in range(first_seed, first_seed + 500):
        text = generate_program(seed)
        actual = evaluate_source(text)
        names = () if actual.invalidated else VARIABLES
        # The result must be right for every behavior of the library that it imports.
        for expected in filter(None, (run_in_cpython(text, seed + offset) for offset in range(3))):
            try:
                counts = [count_matching_values(actual[name], expected[name]) for name in names]
            except (AssertionError, ValueError) as error:
                pytest.fail(f"seed {seed}: {error!r}\n{text}")
        resolved_count += sum(map(bool, counts))
    # Leaving everything unresolved would pass the comparison.
    assert resolved_count > 0.45 * 500 * len(VARIABLES)


DOUBLED_TUPLE = "a = (0,)\n" + "a = (a, a)\n" * 99


LONG_TEXT = "a = 'f' * 5000\n"


@pytest.mark.parametrize(
    "text",
    [
        LONG_TEXT + "x = [{}[a] for n in range(2000)]",
        LONG_TEXT + "a = int(a, 16)\nx = [-a for n in range(2000)]",
        f"a = 0x{'f' * 5000}\nx = [-a for n in range(2000)]",
        "x = [b'" + "f" * 5000 + "'[1:] for n in range(2000)]",
        f"import {'a' * 5000} as a\nx = [a.b for n in range(2000)]",
        *(
            LONG_TEXT + f"x = [{item} for n in range(2000)]"
            for item in ("a[1:]", "a.upper()", "f'{a}.'", "str([a])", "a.join('ab')", "[*a]")
        ),
    ],
    ids=lambda text: text[-45:],
)
def test_memory_is_proportional_to_the_step_limit(text, monkeypatch):
    monkeypatch.setattr(values, "MAX_STEPS", 20_000)
    tracemalloc.start()
    try:
        with pytest.raises((InputError, UnresolvedValueError)):
            evaluate_x(text)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100 * values.MAX_STEPS


@pytest.mark.parametrize(
    "text",
    [
        "x = ('a' * 999).join(['b'] * 999)",
        "x = [0] * 10**12",
        "x = 'ab'\n" + "x = x + x\n" * 99,
        "x = list(range(10**12))",
        "x = [1]\n" + "x.extend(x)\n" * 99,
        "x = [1]\nfor n in x: x.append(n)",
        "x = 'a' * 2000\nx = x.replace('a', x)",
        DOUBLED_TUPLE + "x = a == a",
        DOUBLED_TUPLE + "x = {a: 1}",
        DOUBLED_TUPLE + "x = str(a)",
    ],
    ids=lambda text: text[-20:],
)
def test_exponential_growth_exceeds_the_step_limit(text, monkeypatch):
    monkeypatch.setattr(values, "MAX_STEPS", 20_000)
    with pytest.raises(InputError, match="limit of 20,000 values"):
        evaluate_source(text)


@pytest.mark.parametrize(
    "text",
    [
        "x = 9**9**9",
        "x = 9\n" + "x = x * x\n" * 99,
        "x = f'{1:999999999999}'",
        "x = '%999999999999d' % 1",
        "x = ().__class__.__base__.__subclasses__()",
        "x = open('touched', 'w')",
        "x = __import__('os').mkdir('touched')",
    ],
    ids=lambda text: text[-20:],
)
def test_unsafe_code_is_not_executed(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UnresolvedValueError):
        evaluate_x(text)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "a, *x = [1, 2]",
        "a, x = 5",
        "x = [1]\nfor a in 5:\n    x = [2]",
        "from m import f\nx = [1]\ny = {f(x), 2}",
    ],
)
def test_unsupported_unpacking_and_iteration_are_unresolved(text):
    with pytest.raises(UnresolvedValueError):
        evaluate_x(text)
