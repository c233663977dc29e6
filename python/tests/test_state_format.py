"""Saves namespaces and loads them in fresh interpreters, with no sandbox and no built wheel.

`PINFOLD_TEST_PYTHONS` lists more interpreters, as `PATH` lists folders. Each one loads what each
one saved. This file is also the program that they run, so it imports pytest only under pytest.
"""

import ast
import builtins
import importlib.util
import os
import pickle
import pickletools
import subprocess
import sys
import traceback
import typing
from pathlib import Path
from types import ModuleType

KERNELS = str(Path(__file__).parents[2] / "kernels")
PYTHONS = [sys.executable, *filter(None, os.getenv("PINFOLD_TEST_PYTHONS", "").split(os.pathsep))]


class Case(typing.NamedTuple):
    name: str
    steps: list[str]
    # Run after the load, as one step. Its last statement is an expression.
    check: str
    expected: object
    # A module, or a version of Python, that both sides must have.
    needs: str | tuple[int, int] = (3, 11)


RAISES = "def raises(f, *a):\n    try: f(*a)\n    except Exception as e: return type(e).__name__\n"
DATACLASSES = "from dataclasses import *\nfrom typing import *\n"
PYDANTIC = "from pydantic import BaseModel, Field, field_validator\nfrom typing import *\n"

# fmt: off
CASES = [
    # Data.
    Case("aliasing", ["a = [1]; b = {'a': a}; a.append(a)"], "b['a'] is a is a[1]", True),
    Case("globals", ["g = globals()"], "g is globals()", True),
    Case("order", ["z = [0]; import json; y = 1"], "[n for n in globals() if n in ('z', 'json', 'y')]", ["z", "json", "y"]),
    Case("standard values", ["import collections as c, datetime as d, decimal, fractions, pathlib, re, uuid, array, types", "text = '''[c.Counter('aab'), c.deque([1], 3), c.OrderedDict(a=1), d.datetime(2020, 1, 2, tzinfo=d.UTC), decimal.Decimal('1.5'), fractions.Fraction(1, 3), pathlib.Path('/a/b'), re.compile('a', re.I), uuid.UUID(int=5), array.array('i', [1]), types.SimpleNamespace(a=1), range(3), 1j, ..., type(None), types.FunctionType]'''\nvalues = eval(text)"], "values == eval(text)", True),
    Case("random", ["import random\nr = random.Random(1); s = random.Random(1); r.random(); s.random()"], "r.random() == s.random()", True),
    Case("iterators", ["it = zip([1, 2], map(str, range(5))); next(it)"], "list(it)", [(2, "1")]),
    Case("closed files", ["with open('a.txt', 'w') as f: f.write('x')\nwith open('a.txt', 'rb') as g: pass\nimport os; os.remove('a.txt')"], "f.name, f.mode, f.closed, g.name, g.mode, g.closed, os.path.exists('a.txt')", ("a.txt", "w", True, "a.txt", "rb", True, False)),
    Case("closed temporary file", ["import tempfile\nwith tempfile.NamedTemporaryFile(dir='.') as t: name = t.name"], "t.name == name, t.closed", (True, True)),
    Case("numpy", ["import numpy as np\nfrom numpy import sqrt\nfrom numpy.random import rand\na = np.arange(6).reshape(2, 3); b = [a]; f = np.asfortranarray(np.arange(90000).reshape(300, 300))"], "a[0, 0] = 7\nb[0].tolist(), int(f[1, 0]), sqrt is np.sqrt, rand is np.random.rand", ([[7, 1, 2], [3, 4, 5]], 300, True, True), "numpy"),
    Case("pandas", ["import pandas as pd\ndf = pd.DataFrame({'a': [1, 2], 'b': ['x', 'y'], 't': pd.to_datetime(['2020-01-01', None])})"], "int(df.a.sum()), list(df.b), df.t[1] is pd.NaT", (3, ["x", "y"], True), "pandas"),
    # Imports.
    Case("submodules", ["import xml.etree.ElementTree, os.path as p\nfrom collections import abc"], "xml.etree.ElementTree.fromstring('<a/>').tag, p.basename('a/b'), abc.Sized.__name__", ("a", "b", "Sized")),
    Case("imported names", ["from os import getcwd, environ\nfrom pathlib import Path\nfrom hashlib import sha256\nfrom functools import reduce\nfrom random import randint, random as uniform\nfrom sys import stdout"], "import os, pathlib, hashlib, functools, random, sys\nall(a is b for a, b in [(getcwd, os.getcwd), (environ, os.environ), (Path, pathlib.Path), (sha256, hashlib.sha256), (reduce, functools.reduce), (randint, random.randint), (uniform, random.random), (stdout, sys.stdout)])", True),
    Case("star imports", ["from math import *\nfrom itertools import *\ne = 'mine'"], "sqrt(4), e, list(islice(count(), 2))", (2.0, "mine", [0, 1])),
    Case("builtins", ["kept = [display, input, exit, open, len, str.lower, dict.fromkeys]"], "kept == [display, input, exit, open, len, str.lower, dict.fromkeys]", True),
    # Functions.
    Case("globals are live", ["n = 1\ndef f(): return n"], "n = 2\nf()", 2),
    Case("defaults are not evaluated again", ["n = 1; log = []\ndef f(a=n, *, b=log): return a, b is log", "n = 2"], "f()", (1, True)),
    Case("decorators do not run again", ["seen = []\ndef note(f):\n    seen.append(f); return f\n@note\ndef g(): 'doc'\ng.tag = 3"], "seen == [g], g.tag, g.__doc__", (True, 3, "doc")),
    Case("redefined function", ["def f(): return 1\nold = f\ndef f(): return 2"], "old(), f()", (1, 2)),
    Case("lambdas on one line", ["a = (1,\n 2); fs = [lambda: 1, lambda x=lambda: 2: x(), lambda: lambda: 3]; g = fs[2]()", "h = [(lambda: 4, k) for k in [lambda: 5]][0]"], "fs[0](), fs[1](), g(), h[0](), h[1]()", (1, 2, 3, 4, 5)),
    Case("nested in a statement", ["if True:\n    for _ in [0]:\n        def f(): yield 1\nasync def g(): return 2"], "import inspect\nlist(f()), inspect.iscoroutinefunction(g)", ([1], True)),
    Case("source", ["x = 1\n\ndef f():\n    return 1 / 0\n\ndef g(): pass"], "import inspect, traceback\ntry: f()\nexcept Exception as e: last = traceback.extract_tb(e.__traceback__)[-1]\ninspect.getsource(f), last.lineno, last.line", ("def f():\n    return 1 / 0\n", 4, "return 1 / 0")),
    Case("wrappers", ["import functools\ndef counted(f):\n    @functools.wraps(f)\n    def wrapper(*a):\n        wrapper.calls += 1\n        return f(*a)\n    wrapper.calls = 0\n    return wrapper\n@counted\n@counted\ndef f(x: int): return x\nf(1)"], "f(2), f.calls, f.__name__, f.__annotations__ == {'x': int}", (2, 2, "f", True)),
    Case("wrapper with state", ["def memo(f):\n    n = 0\n    def wrapper():\n        nonlocal n; n += 1\n        return n\n        f()\n    return wrapper\n@memo\ndef f(): pass\nf()"], "f()", 2),
    Case("standard wrappers", ["from functools import *\nfrom contextlib import contextmanager\n@lru_cache(maxsize=7)\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n@cache\ndef one(): return 1\n@contextmanager\ndef cm(): yield 5\nten = partial(fib, 10)"], "with cm() as v: pass\nv, ten(), one(), fib.cache_info().maxsize", (5, 55, 1, 7)),
    Case("decorator class", ["import functools\nclass W:\n    def __init__(self, f): functools.update_wrapper(self, f)\n    def call(self, x): return self.__wrapped__(x)\n    __call__ = functools.partialmethod(call, 3)\n@W\ndef f(x: int): return x"], "f(), f.__name__", (3, "f")),
    Case("string annotations", ["from __future__ import annotations\ndef f(x: Missing):\n    def g(y: Absent): pass\n    return g.__annotations__"], "f.__annotations__, f(0)", ({"x": "Missing"}, {"y": "Absent"})),
    Case("default factory", ["from collections import defaultdict\nd = defaultdict(lambda: defaultdict(int)); d['a']['b'] += 1"], "d['a']['b'], d['c']['d']", (1, 0)),
    # Classes.
    Case("class", ["class A:\n    n = 0\n    def __init__(self): A.n += 1; self.__x = 1\n    def f(self): return self.__x\nclass B(A):\n    def f(self): return super().f() + 1\nb = B(); m = b.f", "A.g = lambda self: 9"], "A.n, b.f(), b.g(), m.__self__ is b, type(b) is B, [n for n in vars(A) if n[0] != '_']", (1, 2, 9, True, True, ["n", "f", "g"])),
    Case("descriptors", ["import functools\nclass A:\n    @property\n    def p(self): return self._p\n    @p.setter\n    def p(self, v): self._p = v * 2\n    @staticmethod\n    def s(): return 1\n    @classmethod\n    def c(cls): return cls.__name__\n    @functools.cached_property\n    def k(self): return []\na = A(); a.p = 2"], "a.p, A.s(), a.c(), a.k is a.k", (4, 1, "A", True)),
    Case("slots", [RAISES + "class A:\n    __slots__ = ('x', '__y')\n    def __init__(self): object.__setattr__(self, 'x', 1)\n    def __setattr__(self, *a): raise TypeError\na = A()"], "a.x, hasattr(a, '__dict__'), raises(setattr, a, 'x', 2)", (1, False, "TypeError")),
    Case("hooks run once", ["log = []\nclass Meta(type):\n    def __init__(cls, *a, **k): log.append(cls.__name__)\nclass Base(metaclass=Meta):\n    subs = []\n    def __init_subclass__(cls, key): Base.subs.append(cls)\nclass A(Base, key=1): pass", "first = A; _ = Base; del Base; Base = _"], "class B(Base, key=2): pass\nlog, Base.subs == [A, B] == Base.__subclasses__(), type(A) is Meta", (["Base", "A", "B"], True, True)),
    Case("abstract", [RAISES + "from abc import *\nclass S(ABC):\n    @abstractmethod\n    def f(self): ...\nclass T(S):\n    def f(self): return 1\nS.register(int)"], "raises(S), T().f(), isinstance(1, S)", ("TypeError", 1, True)),
    Case("nested and ordered", ["import functools\nclass A:\n    @functools.total_ordering\n    class B:\n        def __lt__(self, other): return True\nb = A.B()"], "type(b) is A.B, A.B.__qualname__, b >= b", (True, "A.B", False)),
    Case("exceptions", ["import json, subprocess\nclass E(ValueError):\n    def __init__(self, a, b): super().__init__(f'{a}-{b}'); self.a = a\nes = [E(1, 2), FileNotFoundError(2, 'no', 'f'), json.JSONDecodeError('m', 'd', 0), subprocess.CalledProcessError(returncode=1, cmd='c')]"], "str(es[0]), es[0].a, es[1].filename, es[2].msg, es[3].cmd", ("1-2", 1, "f", "m", "c")),
    Case("container subclasses", ["from collections import *\nclass Lru(OrderedDict):\n    def __init__(self, size): self.size = size\n    def __setitem__(self, k, v): super().__setitem__(k, v * self.size)\nclass Twice(list):\n    def extend(self, v): super().extend(v * 2)\nclass Tally(Counter): pass\nclass Km(float):\n    def __new__(cls, m): return super().__new__(cls, m / 1000)\na = Lru(2); a['k'] = 1; b = Twice([1]); c = Tally('aa'); c.note = 1; d = Km(500)"], "dict(a), a.size, list(b), c['a'], c.note, float(d)", ({"k": 2}, 2, [1], 2, 1, 0.5)),
    Case("attribute hooks", ["class P:\n    def __init__(self, d): self.d = d\n    def __getattr__(self, n): return self.d[n]\nclass D(dict):\n    def __init__(self): self.__dict__ = self\np = P({'a': 1}); d = D(); d.x = 1"], "d.y = 2\np.a, dict(d)", (1, {"x": 1, "y": 2})),
    Case("hash in a cycle", ["def key(n): return n.name\nclass N:\n    def __init__(self, name): self.name = name; self.near = set()\n    def __hash__(self): return hash(key(self))\na = N('a'); b = N('b'); a.near.add(b); b.near.add(a); N.all = {a, b}"], "a in b.near, b in a.near, a in N.all", (True, True, True)),
    Case("own pickling", ["import threading\nclass A:\n    def __getstate__(self): return 1\n    def __setstate__(self, n): self.n = n\na = A(); a.lock = threading.Lock()"], "vars(a)", {"n": 1}),
    Case("dataclass", [DATACLASSES + "n = 1\n@dataclass(order=True)\nclass A:\n    x: int = n\n    tags: list[str] = field(default_factory=lambda: ['t'], metadata={'m': 1})\n    made: ClassVar[list] = []\n    def __post_init__(self, *a): A.made.append(self)\n@dataclass\nclass B(A):\n    seed: InitVar[int] = 0\n    _: KW_ONLY\n    next: Optional['B'] = None\n    def __repr__(self): return 'b'\na = A(); b = B(2)", "n = 5"], "repr(A()), a < A(2), A.made[1] is b, repr(b), asdict(replace(b, x=3)), fields(A)[1].metadata['m'], fields(A)[1].type == list[str]", ("A(x=1, tags=['t'])", True, True, "b", {"x": 3, "tags": ["t"], "next": None}, 1, True)),
    Case("frozen dataclass", [RAISES + DATACLASSES + "@dataclass(frozen=True, slots=True)\nclass P:\n    x: int\n    y: int = field(default=4, init=False)\n@dataclass(frozen=True)\nclass Q:\n    p: P\ns = {Q(P(1))}"], "@dataclass(frozen=True)\nclass R(Q):\n    z: int = 0\nQ(P(1)) in s, P(2).y, raises(setattr, Q(0), 'new', 1), hasattr(P(1), '__dict__'), repr(R(1))", (True, 4, "FrozenInstanceError", False, "R(p=1, z=0)")),
    Case("enums", ["from enum import *\nclass C(Enum):\n    R = auto(); G = auto(); ALIAS = 1\n    def f(self): return self.name\n    @classmethod\n    def _missing_(cls, v): return cls.G\nclass I(IntEnum): A = 1\nclass S(StrEnum): A = auto()\nclass M(str, Enum): A = 'x'\nclass F(Flag): X = 1; Y = 2\nd = {C.R: F.X | F.Y}; K = Enum('K', 'a b')"], "d[C(1)] is F(3), C.ALIAS.f(), C(9).name, len(C), I.A + 1, str(I.A), f'{S.A}', M('x') == 'x', str(M.A), (~F.X).name, K.b.value", (True, "R", "G", 2, 2, "1", "a", True, "M.A", "Y", 2)),
    Case("enum with a constructor", ["from enum import Enum\nlog = []\nclass P(int, Enum):\n    def __new__(cls, n, label):\n        m = int.__new__(cls, n * 2); m._value_ = n; return m\n    def __init__(self, n, label): self.label = label; log.append(n)\n    A = 1, 'a'"], "P(1).label, P.A + 0, log", ("a", 2, [1])),
    Case("named tuples", ["from collections import namedtuple\nfrom typing import *\nT = TypeVar('T')\nPt = namedtuple('Point', 'x y', defaults=[0])\nclass N(NamedTuple):\n    a: int\n    b: str = 'b'\n    def f(self): return self.a\nclass S(namedtuple('S', 'v')):\n    def __new__(cls, v): return super().__new__(cls, v + 1)\nclass G(NamedTuple, Generic[T]):\n    t: T\nv = [Pt(1), N(2), S(1)]"], "repr(v), v[1].f(), N(3)._replace(a=4).b, N.__annotations__ == {'a': int, 'b': str}, G[int](1).t", ("[Point(x=1, y=0), N(a=2, b='b'), S(v=2)]", 2, "b", True, 1)),
    Case("typed dict", ["from typing import *\nclass A(TypedDict):\n    x: int\nclass B(A, total=False):\n    y: list['B']"], "class C(B):\n    z: int\nB(x=1), sorted(C.__required_keys__), list(get_type_hints(C))", ({"x": 1}, ["x", "z"], ["x", "y", "z"])),
    Case("generics", ["from typing import *\nT = TypeVar('T', bound='Box'); P = ParamSpec('P'); Id = NewType('Id', int)\nclass Box(Generic[T]):\n    def f(self, g: Callable[P, T], *a: P.args) -> Optional['Box[T]']: ...\nclass Ints(Box[int]): pass\nb = Box[int](); Alias = dict[str, int | None] | Literal['a'] | Annotated[int, 1]"], "Box.__parameters__ == (T,), b.__orig_class__ == Box[int], Id(1), get_type_hints(Box.f)['return'] == Optional[Box[T]], Alias == dict[str, int | None] | Literal['a'] | Annotated[int, 1]", (True, True, 1, True, True)),
    Case("protocol", [RAISES + "from typing import *\n@runtime_checkable\nclass P(Protocol):\n    def f(self): ...\nclass A:\n    def f(self): ...\nclass B(P):\n    def __init__(self): self.x = 1\nb = B()"], "isinstance(A(), P), isinstance(1, P), issubclass(A, P), raises(P), B().x", (True, False, True, "TypeError", 1)),
    Case("type parameters", ["class Box[T]:\n    def f[U](self, u: U) -> T: return T, U\ntype Pair[T] = tuple[T, T]"], "Box[int]().f(0)[0] is Box.__type_params__[0], str(Pair.__value__)", (True, "tuple[T, T]"), (3, 12)),
    Case("lazy annotations", [DATACLASSES + "@dataclass\nclass A:\n    next: B | None = None\n@dataclass\nclass B(A):\n    n: int = 1\ndef f(a: Missing): ..."], "get_type_hints(A)['next'] == B | None, repr(B()), f.__annotations__", (True, "B(next=None, n=1)", {"a": "Missing"}), (3, 14)),
    Case("pydantic", [RAISES + PYDANTIC + "import enum\nclass A(BaseModel):\n    class Kind(enum.Enum): X = 1\n    kind: Kind = Kind.X\n    n: int = Field(1, gt=0)\n    seen: ClassVar[list] = []\n    @field_validator('n')\n    @classmethod\n    def double(cls, n): return n * factor\nclass B(BaseModel):\n    a: list[A] = Field(default_factory=list)\n    b: Optional['B'] = None\nfactor = 2; b = B(a=[{'n': 2}]); A.seen.append(1)", "del Field"], "b.a[0].n, type(b.a[0]) is A, A(n=3).n, raises(lambda: A(n=0)), A.seen, A(kind=1).kind is A.Kind.X is b.a[0].kind, 'Field' in globals()", (4, True, 6, "ValidationError", [1], True, False), "pydantic"),
]

# Each has the variables that cannot be saved in place of an expected value.
UNSAVEABLE = [
    Case("generator", ["g = (n for n in [1]); box = {'g': [g]}"], "", {"g": "it is a generator", "box": "it holds a generator"}),
    Case("closure", ["def make(n):\n    def inc(): return n\n    return inc\nf = make(1); fs = [f]"], "", {"f": "it is a closure (`make.<locals>.inc`)", "fs": "it holds a closure (`make.<locals>.inc`)"}),
    Case("redefined class", ["class A: pass\nclass B(A): pass\na = A()", "class A: pass"], "", {"B": "it holds a class that has since been redefined or deleted (`A`)", "a": "it is an instance of a class that has since been redefined or deleted (`A`)"}),
    Case("local class", ["def make():\n    class L: pass\n    return L()\nx = make()"], "", {"x": "it is an instance of a class that is local to a function (`make.<locals>.L`)"}),
    Case("resources", ["import itertools, threading\nf = open('b.txt', 'w'); lock = threading.Lock(); n = itertools.count()"], "", {"f": "it is an open file", "lock": "it is a lock", "n": "it is an object of type `itertools.count`"}),
    Case("finalizer", ["import tempfile\nd = tempfile.TemporaryDirectory(dir='.')"], "", {"d": "it holds an object of type `weakref.finalize`"}),
    Case("connection", ["import sqlite3\ndb = sqlite3.connect(':memory:')"], "", {"db": "it is an object of type `sqlite3.Connection`"}, "sqlite3"),
    Case("no source", ["exec('def f(): pass')\nimport functools\n@functools.singledispatch\ndef g(x): pass"], "", {"f": "it is a function that was made by a library or by `exec` (`f`)", "g": "it is a function that was made by a library or by `exec` (`g`)"}),
    Case("deep", ["x = []\nfor _ in range(200_000): x = [x]"], "", {"x": "it is nested too deeply"}),
    Case("failing hook", ["class A:\n    def __getstate__(self): raise ValueError('no')\na = A()"], "", {"a": "it is an object of type `A` that failed to pickle (ValueError: no)"}),
    Case("pydantic reads data", [PYDANTIC + "import time\nn = 1\nclass A(BaseModel):\n    x: int = n\nclass B(BaseModel):\n    t: float = time.time()"], "", {"A": "it is a class made by a library (`A`) whose definition depends on `n`", "B": "it is a class made by a library (`B`) whose definition depends on `time.time`"}, "pydantic"),
]
# fmt: on


class Session:
    """As much of a kernel as saving and loading need. It takes over `__main__`."""

    def __init__(self, authorized=None):
        sys.path.insert(0, KERNELS)
        from pinfold_kernel import policy, records, sources, state, streams

        self.state, self.records, self.count = state, records, 0
        for clear_cache in typing._cleanups:  # or forward references would lead to the last session
            clear_cache()
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(builtins).update(
            display=self.display,
            input=streams.no_input,
            exit=sys.exit,
            _pinfold_unless_stopping=lambda caught=BaseException: caught,
            _pinfold_final_answer=self.proxy("final_answer"),
        )
        rules = policy.Policy(authorized or ["*"], [])
        self.namespace = vars(main)
        self.namespace["__builtins__"] = rules.builtins() if authorized else builtins
        self.scope = state.Scope(
            self.namespace, sources.Sources(), self.proxy, rules.allows, os.getcwd()
        )

    def display(self):
        pass

    def proxy(self, name):
        def tool(*args):
            return name, *args

        tool._pinfold_tool = name
        return tool

    def run(self, *steps, rewrite=str):
        for source in steps:
            self.count += 1
            filename = f"<step {self.count}>"
            code = compile(rewrite(source), filename, "exec", dont_inherit=True)
            self.scope.sources.add(filename, source, code)
            exec(code, self.namespace)
            self.scope.sources.note_classes(filename, self.namespace)
        return self

    def check(self, source):
        *body, last = source.split("\n")
        return eval(last, self.run("\n".join(body)).namespace)

    def dump(self, keep_handles=False, skip=False, limit=2**30):
        names = [name for name in self.namespace if not name.startswith("__")]
        return self.state.dump(self.scope, names, keep_handles=keep_handles, skip=skip, limit=limit)

    def save(self, **options):
        data, reasons = self.dump(**options)
        assert data is not None, reasons
        return data

    def load(self, data):
        self.state.load(self.scope, [data[:7], data[7:]])
        return self


def save_case(case, _):
    return Session().run(*case.steps).save()


def load_case(case, data):
    """Checks the state as it was loaded, and after a second trip."""
    first = Session().load(data)
    again = first.save()
    return first.check(case.check), Session().load(again).check(case.check)


def refuse_case(case, _):
    session = Session().run(*case.steps, "fine = 1")
    (nothing, reasons), (data, skipped) = session.dump(), session.dump(skip=True)
    loaded = Session().load(data).namespace
    assert nothing is None and skipped == reasons
    assert loaded["fine"] == 1 and not loaded.keys() & reasons.keys()
    return reasons


def serve():
    """Answers a batch of jobs, each in a fork so that no job finds another's imports."""
    for action, case, data in ast.literal_eval(sys.stdin.read()):
        case = Case(*case)
        if isinstance(case.needs, str):
            able = importlib.util.find_spec(case.needs)
        else:
            able = sys.version_info >= case.needs
        if os.fork() == 0:
            try:
                answer = ("done", globals()[action](case, data)) if able else ("skipped", None)
            except BaseException:
                answer = "failed", traceback.format_exc()
            print(repr(answer), flush=True)
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    program = sys.modules["__main__"]  # outlives the sessions that replace it
    serve()
    sys.exit()

import pytest  # noqa: E402


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Gives one case's answer from a batch, which runs when it is first needed."""
    batches = {}

    def batch(python, action, cases, saver=None):
        if (python, action, saver) not in batches:
            saved = batch(saver, "save_case", cases) if saver else {}
            jobs = [(action, tuple(case), saved.get(case.name, [0, 0])[1]) for case in cases]
            output = subprocess.run(
                [python, "-B", __file__],
                input=repr(jobs),
                stdout=subprocess.PIPE,
                text=True,
                cwd=tmp_path_factory.mktemp("work"),
                timeout=300,
                check=True,
            ).stdout
            answers = map(ast.literal_eval, output.splitlines())
            names = [case.name for case in cases]
            batches[python, action, saver] = dict(zip(names, answers, strict=True))
        return batches[python, action, saver]

    def ask(case, *job):
        status, answer = batch(*job)[case.name]
        if status == "skipped":
            pytest.skip(f"needs {case.needs}")
        assert status == "done", answer
        return answer

    return ask


@pytest.fixture
def session():
    """`Session`, for use in this process."""
    main, path, before = sys.modules["__main__"], sys.path[:], vars(builtins).copy()
    yield Session
    sys.modules["__main__"], sys.path[:] = main, path
    for name in vars(builtins).keys() - before.keys():
        delattr(builtins, name)
    vars(builtins).update(before)


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.mark.parametrize("loader", PYTHONS)
@pytest.mark.parametrize("saver", PYTHONS)
@each_case
def test_round_trip(ask, case, saver, loader):
    ask(case, saver, "save_case", CASES)
    assert ask(case, loader, "load_case", CASES, saver) == (case.expected, case.expected)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("case", UNSAVEABLE, ids=lambda case: case.name)
def test_what_cannot_be_saved_is_named(ask, case, python):
    assert ask(case, python, "refuse_case", UNSAVEABLE) == case.expected


@each_case
def test_the_pickle_has_one_name_of_ours(ask, case):
    texts = {
        arg
        for _, arg, _ in pickletools.genops(ask(case, PYTHONS[0], "save_case", CASES))
        if isinstance(arg, str)
    }
    assert {text for text in texts if "pinfold" in text} == {"pinfold_kernel.state"}


def test_tools_are_saved_by_name(session):
    saver = session()
    saver.namespace["kept"] = [saver.proxy("search")]
    saver.run(
        "import functools\n@functools.wraps(kept[0])\ndef f(): return 1\ng = functools.cache(kept[0])"
    )
    check = "kept[0](1), f(), g(2), g.cache_info().misses"
    assert session().load(saver.save()).check(check) == (("search", 1), 1, ("search", 2), 1)


def test_loaded_functions_are_rewritten_like_steps(session):
    steps = "final_answer = 1\ndef f(): return final_answer(2)\ndef g(final_answer): return final_answer(2)\ndef h():\n    try: 1 / 0\n    except: pass"
    saver = session().run(
        steps, rewrite=lambda text: text.replace("f(): return ", "f(): return _pinfold_")
    )
    loader = session().load(saver.run("def cell(): return final_answer(2)").save())
    assert loader.check("final_answer = float\nf(), g(str), cell()") == (
        ("final_answer", 2),
        "2",
        2.0,
    )
    builtins._pinfold_unless_stopping = lambda: ()
    with pytest.raises(ZeroDivisionError):
        loader.check("h()")


def test_loaded_steps_do_not_clash_with_new_ones(session):
    second = session().load(session().run("def f(): return 1").save()).run("def g(): return 2")
    third = session().load(second.save()).run("def h(): return 3")
    assert third.check("[(x(), x.__code__.co_filename) for x in (f, g, h)]") == [
        (1, "<step 1, saved x2>"),
        (2, "<step 1, saved>"),
        (3, "<step 1>"),
    ]


@pytest.mark.parametrize("keep", [False, True])
def test_values_from_the_host(session, keep):
    saver = session()
    records = saver.records
    values = {
        "record": records.make_record("User", {"name": "a", records.ORIGIN: 7}),
        "point": records.make_named_tuple("Point", {"x": 1}),
        "opaque": records.Opaque("T", "text"),
        "handle": records.Handle(3, "Db", ("query",)),
    }
    saver.namespace.update(values)
    data, reasons = saver.dump(keep_handles=keep, skip=True)
    loaded = session().load(data).namespace
    assert reasons == ({} if keep else {"handle": "it is a handle to a `Db` on the host"})
    assert all(repr(loaded[name]) == repr(values[name]) for name in values.keys() - reasons.keys())
    assert records.origin_of(loaded["record"]) == ({records.ORIGIN: 7} if keep else {})
    assert b"records" not in data


@pytest.mark.parametrize(
    ("step", "refused"),
    [
        ("import os as x", "os"),
        ("from os import getcwd as x", "os"),
        ("from os import environ as x", "os"),
        ("from pathlib import Path as x", "pathlib"),
        ("from bisect import *", "bisect"),
        ("from json import JSONDecoder as x", None),
        ("x = open; y = type(None); z = int", None),
    ],
)
def test_the_import_policy_of_the_loader_applies(session, step, refused):
    data, loader = session().run(step).save(), session(authorized=["json"])
    if refused is None:
        loader.load(data)
    else:
        with pytest.raises(loader.state.LoadError, match=f"Import of {refused} is not allowed"):
            loader.load(data)


def test_a_failed_load_says_why(session):
    data = session().run("import colorsys as c\ndef f(): return 1 + 2").save()
    python = "{}.{}".format(*sys.version_info)
    for damaged, message in [
        (
            data.replace(b"colorsys", b"colorsyz"),
            "`c`: ModuleNotFoundError: No module named 'colorsyz'",
        ),
        (
            data.replace(b"1 + 2", b"1 ? 2"),
            f"`f`: Python {python} cannot compile `def f(): return 1 ? 2`: invalid syntax",
        ),
        (
            data.replace(b"statement", b"hologram!"),
            "`f`: it was saved by a later release of Pinfold, as a `hologram!`",
        ),
        (b"", "the state: EOFError: Ran out of input"),
    ]:
        loader = session()
        with pytest.raises(loader.state.LoadError) as caught:
            loader.load(damaged)
        assert str(caught.value) == f"cannot load {message}"
    with pytest.raises(loader.state.LoadError, match="only a sandbox"):
        pickle.loads(data)


def test_the_limit_stops_a_save_early(session):
    saver = session().run(
        "seen = []\nclass A:\n    def __getstate__(self): seen.append(1)\nx = [bytes(2**20), A()]"
    )
    assert saver.dump(limit=2**19) == (
        None,
        {"x": "with it, the variables are larger than `max_value_mb`"},
    )
    assert saver.check("seen") == []


def test_saving_changes_nothing(session):
    saver = session().run("class A:\n    x: int\na = A(); it = iter([1]); g = (n for n in [2])")
    snapshot = "list(globals()), list(vars(A))"
    before = saver.check(snapshot)
    saver.dump(skip=True)
    assert (saver.check(snapshot), saver.check("[*it, *g]")) == (before, [1, 2])
