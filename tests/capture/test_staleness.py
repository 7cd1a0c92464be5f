"""Call, change something outside the arguments, and call again: the result is never stale."""

import pytest

import fad
from tests.support.cells import cell, compare

MODEL = """
class Model:
    rate = 2.0
    def __init__(self):
        self.k, self.w, self.t, self.history = 3, np.array([1.0, 2, 3]), 0, []
model = Model()
"""

# Each row: the source of f, then changes. These need no new trace.
LOADED = {
    "global float": ("SCALE = 2.0\nf = lambda x: SCALE * np.sum(x * x)", "SCALE = 7.0"),
    "global array": (
        "DATA = np.arange(3.0)\nf = lambda x: np.sum(x * (DATA * 2))",
        "DATA[:] = 5, 6, 7",
        "DATA = np.ones(3)",
    ),
    "NumPy scalar": ("S = np.float64(2)\nf = lambda x: x[0] * np.sqrt(S)", "S = np.float64(9)"),
    "math of a float": ("S = 2.0\nf = lambda x: x[0] * math.log(S) ** 2", "S = 5.0"),
    "closure": (
        "def make(k):\n def f(x): return k * x[0]\n def put(v):\n  nonlocal k; k = v\n return f, put\nf, put = make(2.0)",
        "put(3.0)",
    ),
    "inner function": ("K = 2.0\ndef f(x):\n g = lambda v: K * v\n return sum(g(v) for v in x)", "K = 3.0"),
    "attribute": (MODEL + "f = lambda x: model.w @ x", "model.w[0] = 9", "model.w = -model.w"),
    "class attribute": (MODEL + "f = lambda x: model.rate * x[0]", "Model.rate = 5.0"),
    "attribute of type()": (MODEL + "f = lambda x: type(model).rate * x[0]", "Model.rate = 5.0"),
    "getattr": (MODEL + "f = lambda x: getattr(model, 'w') @ x", "model.w = -model.w"),
    "vars": (MODEL + "f = lambda x: vars(model)['w'] @ x + model.__dict__['w'][0]", "model.w = -model.w"),
    "attrgetter": (
        MODEL + "get = operator.attrgetter('w')\nf = lambda x: get(model) @ x",
        "model.w = -model.w",
    ),
    "copy": (
        MODEL + "f = lambda x: copy.copy(model).w @ x * copy.deepcopy(model).w[0]",
        "model.w = -model.w",
    ),
    "slots": (
        "class A:\n __slots__ = ('k',)\na = A(); a.k = 2.0\nf = lambda x: a.k * x[0]",
        "a.k = 3.0",
    ),
    "property": (
        "class A:\n k = 2.0\n @property\n def twice(self): return 2 * self.k\na = A()\nf = lambda x: a.twice * x[0]",
        "A.k = 3.0",
    ),
    "__getattr__": (
        "class A:\n table = {'k': 2.0}\n def __getattr__(self, name): return self.table[name]\n"
        "a = A()\nf = lambda x: a.k * x[0]",
        "A.table['k'] = 3.0",
    ),
    "descriptor": (
        "class D:\n k = 2.0\n def __get__(self, obj, kind): return self.k\nclass A:\n d = D()\n"
        "a = A()\nf = lambda x: a.d * x[0]",
        "D.k = 3.0",
    ),
    "super": (
        "class A:\n k = 2.0\n def loss(self, x): return self.k * x[0]\n"
        "class B(A):\n def loss(self, x): return super().loss(x) * super().k\nf = B().loss",
        "A.k = 3.0",
    ),
    "static and class methods": (
        "K = 2.0\nclass A:\n j = 1.0\n @staticmethod\n def s(v): return K * v\n"
        " @classmethod\n def c(cls, v): return cls.j * cls.s(v)\nf = lambda x: A.c(x[0]) + A().s(x[1])",
        "K = 3.0; A.j = 4.0",
    ),
    "callable object": (
        "class A:\n def __call__(self, x): return self.k * x[0]\nf = A(); f.k = 2.0",
        "f.k = 3.0",
    ),
    "dataclass method": (
        "@dataclasses.dataclass\nclass A:\n w: object\n def loss(self, x): return self.w @ x\n"
        "a = A(np.ones(3)); f = a.loss",
        "a.w = np.arange(3.0)",
    ),
    "dataclass as a tree": (
        "@dataclasses.dataclass\nclass A:\n w: object\na = A(np.ones(3))\n"
        "f = lambda x: fad.tree.map(lambda w: w * x, a).w.sum() + dataclasses.replace(a).w[1] * x[0]",
        "a.w = np.arange(3.0)",
    ),
    "named tuple": (
        "P = collections.namedtuple('P', 'a b'); p = P(1.0, np.ones(3))\nf = lambda x: p.a * (p._replace(a=0).b @ x)",
        "p = P(2.0, np.arange(3.0))",
    ),
    "class without a module": (
        "made = {}; exec('class A:\\n k = 2.0', made); A = made['A']\nf = lambda x: A().k * x[0]",
        "A.k = 3.0",
    ),
    "exception class": (
        "K = 2.0\nclass E(Exception):\n def __init__(s, v): super().__init__('text'); s.v = K * v\n"
        "def f(x):\n try: raise E(x[0])\n except E as error: return error.v",
        "K = 3.0",
    ),
    "metaclass": (
        "class M(type):\n k = 2.0\nclass A(metaclass=M): pass\nf = lambda x: A.k * x[0]",
        "M.k = 3.0",
    ),
    "enum value": (
        "import enum\nE = enum.Enum('E', {'A': [1.0]})\nf = lambda x: E.A.value[0] * x[0]",
        "E.A.value[0] = 3.0",
    ),
    "added builtin": (
        "import builtins\nbuiltins.FAD_K = 2.0\nf = lambda x: FAD_K * x[0]",
        "builtins.FAD_K = 3.0",
    ),
    "namespace": ("p = types.SimpleNamespace(k=2.0)\nf = lambda x: p.k * x[0]", "p.k = 3.0"),
    "module": ("m = types.ModuleType('m'); m.k = 2.0\nf = lambda x: m.k * x[0]", "m.k = 3.0"),
    "import inside": (
        "import sys; m = sys.modules['made_up'] = types.ModuleType('made_up'); m.k = 2.0\n"
        "def f(x):\n from made_up import k\n return k * x[0]",
        "m.k = 3.0",
    ),
    "dict entry": (
        "P = {'k': 2.0, 'n': 1}\nf = lambda x: P['k'] * x[0]",
        "P['k'] = 3.0; P['n'] = 2",
        "P = {'k': 4.0}",
    ),
    "dict.get": ("P = {'k': 2.0}\nf = lambda x: P.get('k') * P.get('j', 3) * x[0]", "P['k'] = 3.0"),
    "whole dict": (
        "P = {'a': 2.0, 'b': 1.0}\nf = lambda x: (lambda a, b: a - b)(**P) * x[0]",
        "P['a'] = 5.0",
    ),
    "list of arrays": (
        "WS = [np.ones(3), np.ones(3)]\ndef f(x):\n for w in WS: x = np.tanh(w * x)\n return x.sum()",
        "WS[1] = -WS[1]",
        "WS[0][1] = 4",
    ),
    "list as an operand": ("W = [1.0, 2.0, 3.0]\nf = lambda x: np.sum(x * W) + np.dot(W, x)", "W[1] = 5.0"),
    "tuple": ("P = (1.0, 2.0)\ndef f(x):\n a, b = P\n return a * x[0] + b", "P = (3.0, 4.0)"),
    "default": (
        "def f(x, w=np.ones(3), *, k=2.0): return k * w @ x",
        "f.__defaults__[0][0] = 5; f.__kwdefaults__['k'] = 3.0",
    ),
    "function attribute": ("def f(x): return f.k * x[0]\nf.k = 2.0", "f.k = 3.0"),
    "partial": (
        "W = np.ones(3)\nf = functools.partial(lambda w, x, k: k * w @ x, W, k=2.0)",
        "W[0] = 5; f.keywords['k'] = 3.0",
    ),
    "bound method of an array": ("W = np.ones(3); dot = W.dot\nf = lambda x: dot(x)", "W[0] = 5"),
    "a view and its base": ("W = np.arange(4.0); V = W[1:]\nf = lambda x: V @ x * W[1]", "W[1] = 5"),
    "index array": ("I = np.array([0, 0, 2])\nf = lambda x: np.sum(x[I] ** 2)", "I[1] = 1"),
    "map": ("K = 2.0\ndef g(v): return K * v\nf = lambda x: sum(map(g, map(math.sin, x)))", "K = 3.0"),
    "reduce": ("K = 2.0\ndef g(a, b): return K * a + b\nf = lambda x: functools.reduce(g, x)", "K = 3.0"),
    "sort key": ("K = 2.0\ndef g(v): return K * v\nf = lambda x: K * sorted(x, key=g)[0]", "K = 3.0"),
    "tree.map": ("K = 2.0\ndef g(v): return K * v\nf = lambda x: fad.tree.map(g, [x])[0].sum()", "K = 3.0"),
    "generator": ("K = 2.0\ndef g(x):\n yield from (K * v for v in x)\nf = lambda x: sum(g(x))", "K = 3.0"),
    "decorator": (
        "K = 2.0\ndef d(g):\n @functools.wraps(g)\n def h(*a, **k): return K * g(*a, **k)\n return h\n"
        "@d\ndef f(x): return x[0] * K",
        "K = 3.0",
    ),
    "operators of a class": (
        "K = 2.0\nclass V:\n def __init__(self, v): self.v = v\n def __add__(self, o): return V(self.v + K * o.v)\n"
        " def __radd__(self, o): return V(K * self.v + o)\n def __neg__(self): return V(-K * self.v)\n"
        " def __rmul__(self, o): return V(o * K * self.v)\n def __abs__(self): return K * math.fabs(self.v)\n"
        "f = lambda x: abs(x[0] * -sum(V(v) for v in x))",
        "K = 3.0",
    ),
    "container class": (
        "class C:\n w = np.ones(3)\n def __len__(self): return len(self.w)\n def __getitem__(self, i): return self.w[i]\n"
        "c = C()\nf = lambda x: sum(a * b for a, b in zip(c, x)) + c[1] * len(c) * x[0]",
        "C.w[1] = 5",
    ),
    "context manager": (
        "class C:\n k = 2.0\n def __enter__(self): return self.k\n def __exit__(self, *e): pass\n"
        "def f(x):\n with C() as k: return k * x[0]",
        "C.k = 3.0",
    ),
    "match": (
        MODEL + "def f(x):\n match model, x[0]:\n  case Model(w=w), float(v): return v * w[0]",
        "model.w = -model.w",
    ),
    "cached function": (
        "@functools.cache\ndef g(n): return np.arange(n) * K\nK = 2.0\nf = lambda x: g(3) @ x",
        "K = 3.0",
        "g.cache_clear()",
    ),
    "vectorize": (
        "K = 2.0\ng = np.vectorize(lambda v: K * math.sin(v))\nf = lambda x: g(x).sum()",
        "K = 3.0",
    ),
    "apply_along_axis": (
        "K = 2.0\ndef g(v): return K * v.sum()\nf = lambda x: np.apply_along_axis(g, 0, x)",
        "K = 3.0",
    ),
    "inner gradient": ("K = 2.0\ng = fad.grad(lambda v: K * v**3)\nf = lambda x: g(x[0])", "K = 3.0"),
    "library source": (
        "W = np.arange(3.0)\nfrom scipy.optimize import rosen\nf = lambda x: rosen(x) * rosen(W)",
        "W[0] = 3",
    ),
    **{
        f"sparse {kind}": (
            f"import scipy.sparse\nS = scipy.sparse.{kind}(np.triu(np.ones((3, 3)))); W = np.arange(3.0)\n"
            "f = lambda x: np.sum(S @ x * S.dot(W))",
            "S.data[:] = np.arange(S.data.size).reshape(S.data.shape)",
        )
        for kind in ("csr_array", "csc_matrix", "coo_array", "dia_matrix")
    },
    "interpolant": (
        "from scipy.interpolate import CubicSpline\ns = CubicSpline([0, 1, 2], [1, 3, 2])\nf = lambda x: s(0.5) * x[0]",
        "s.c[:] = 1",
    ),
    "frozen distribution": (
        "from scipy import stats\nM = np.zeros(3); prior = stats.norm(M, 2.0)\nf = lambda x: prior.logpdf(x).sum()",
        "M[0] = 3",
    ),
}

# These need one new trace for each change.
GUARDED = {
    "int attribute": (MODEL + "f = lambda x: model.k * np.sum(x)", "model.k = 4"),
    "int to float": ("K = 2\nf = lambda x: K * x[0]", "K = 2.5"),
    "float to array": ("K = 2.0\nf = lambda x: np.sum(K * x)", "K = np.arange(3.0)", "K = np.ones((2, 1))"),
    "dtype": ("W = np.ones(3)\nf = lambda x: W @ x", "W = np.arange(3)"),
    "flag": ("ON = True\nf = lambda x: x[0] if ON else x[1]", "ON = False"),
    "string": ("HOW = 'a'\nf = lambda x: {'a': x[0], 'b': x[1]}[HOW]", "HOW = 'b'"),
    "None": ("W = None\nf = lambda x: x[0] if W is None else W @ x", "W = np.ones(3)"),
    "size": ("N = 2\nf = lambda x: sum(x[i] for i in range(N))", "N = 3"),
    "float in a branch": ("K = 2.0\nf = lambda x: x[0] if K > 1 else x[1]", "K = 0.0"),
    "float as a key": ("K = 0.5\nf = lambda x: {0.5: x[0], 1.5: x[1]}[K]", "K = 1.5"),
    "helper redefined": ("def g(v): return 2 * v\nf = lambda x: g(x[0])", "def g(v): return v * v"),
    "code replaced": ("def f(x): return x[0]", "f.__code__ = (lambda x: x[1]).__code__"),
    "builtin shadowed": ("f = lambda x: abs(x[0])", "abs = np.sin"),
    "method replaced": (
        "class A:\n def g(self, v): return v\na = A()\nf = lambda x: a.g(x[0])",
        "A.g = lambda self, v: v * v",
        "a.g = np.sin",
    ),
    "instance hides class": (MODEL + "f = lambda x: model.rate * x[0]", "model.rate = 7.0"),
    "subclass hides base": (
        "class A:\n k = 2.0\nclass B(A): pass\nb = B()\nf = lambda x: b.k * x[0]",
        "B.k = 3.0",
    ),
    "class replaced": (
        "class A:\n k = 2.0\nclass B:\n k = 3.0\na = A()\nf = lambda x: a.k * x[0]",
        "a.__class__ = B",
    ),
    "another instance": (MODEL + "f = lambda x: model.w @ x", "model = Model(); model.w[0] = 5"),
    "hasattr": (MODEL + "f = lambda x: x[0] if hasattr(model, 'new') else x[1]", "model.new = 1"),
    "new key": ("P = {}\nf = lambda x: P.get('k', 2) * x[0]", "P['k'] = 3"),
    "membership": ("P = {1}\nf = lambda x: x[0] if 2 in P else x[1]", "P.add(2)"),
    "longer list": ("W = [1.0]\nf = lambda x: sum(W) * x[0]", "W.append(2.0)"),
    "long list": (
        "W = [float(i) for i in range(99)]\nf = lambda x: np.sum(np.array(W)) * x[0]",
        "W[50] = 0.5",
    ),
    "long nested list": (
        "W = [[1.0] * 3 for _ in range(20)]\nf = lambda x: np.sum(np.array(W) @ x)",
        "W[7][1] = 5.0",
    ),
    "slice": ("S = slice(0, 2)\nf = lambda x: x[S].sum()", "S = slice(1, 3)"),
    "two names part": ("A = B = np.ones(3)\nf = lambda x: (A + 2 * B) @ x", "B = np.zeros(3)"),
    "untraceable on a float": (
        "from scipy.special import struve\nM = 0.5\nf = lambda x: struve(0, M) * x[0]",
        "M = 0.25",
    ),
}

# These are traced on every call.
UNWATCHED = {
    "np.random": ("np.random.seed(0)\nf = lambda x: np.sum(x * np.random.normal(size=3))",),
    "random.gauss": ("random.seed(0)\nf = lambda x: x[0] * random.gauss(0, 1)",),
    "mapped random": ("random.seed(0)\nf = lambda x: x[0] * sum(map(random.gauss, [0], [1]))",),
    "generator object": ("rng = np.random.default_rng(0)\nf = lambda x: x[rng.integers(3)] * rng.random()",),
    "shuffle": (
        "rng = np.random.default_rng(0); W = np.arange(3.0)\ndef f(x):\n rng.shuffle(W)\n return W @ x",
    ),
    "rvs": ("from scipy import stats\nnp.random.seed(0)\nf = lambda x: x[0] * stats.norm.rvs()",),
    "next": ("it = iter([1.0, 2.0, 3.0])\nf = lambda x: next(it) * x[0]",),
    "next of a generator": ("it = (np.full(3, i) for i in range(9))\nf = lambda x: next(it) @ x",),
    "for over an iterator": ("it = itertools.count()\ndef f(x):\n for i in it: return i * x[0]",),
    "environment": (
        "import os; os.environ['FAD_K'] = '2'\nf = lambda x: float(os.environ['FAD_K']) * x[0]",
        "os.environ['FAD_K'] = '3'",
    ),
    "globals()": ("K = 2.0\ndef f(x):\n names = globals()\n return names['K'] * x[0]", "K = 3.0"),
    "eval": ("K = 2.0\nf = lambda x: eval('K * x[0]')", "K = 3.0"),
    "__eq__": (
        "K = 1\nclass A:\n def __eq__(self, o): return o == K\nf = lambda x: x[0] if 1 in [A()] else x[1]",
        "K = 2",
    ),
    "class in the function": ("K = 2.0\ndef f(x):\n class A:\n  k = K\n return A.k * x[0]", "K = 3.0"),
    "dict subclass": ("class D(dict): pass\nd = D(k=2.0)\nf = lambda x: d['k'] * x[0]", "d['k'] = 3.0"),
    "structured array": ("D = np.ones(3, [('t', float)])\nf = lambda x: D['t'] @ x", "D['t'][0] = 5"),
    "array of durations": ("Z = np.ones(3, 'm8[s]')\nf = lambda x: Z.astype(float) @ x", "Z[0] = 5"),
    "untraceable on data": ("W = np.arange(3.0)\nf = lambda x: np.packbits(W > 0)[0] * x[0]", "W[0] = 5"),
    "text": ("K = 2.0\nf = lambda x: len(str(K) + '%s' % K + f'{K!r}') * x[0]", "K = 2.125"),
}

# Each row: the source of f, the state to compare, the number of traces, and changes.
EFFECTS = {
    "counter": (MODEL + "def f(x):\n model.t += 1\n return x[0]", "model.t", 1, "model.t = 10"),
    "counter that is read": (MODEL + "def f(x):\n model.t += 1\n return np.sum(x) * model.t", "model.t", 1, ""),
    "counter written out": (MODEL + "def f(x):\n model.t = model.t + 2\n return x[0]", "model.t", 1),
    "global counter": ("N = 0\ndef f(x):\n global N\n N += 1\n return x[0]", "N", 1),
    "nonlocal counter": (
        "def make():\n n = 0\n def f(x):\n  nonlocal n; n += 1\n  return n * x[0]\n return f, lambda: n\nf, n = make()",
        "n()",
        1,
    ),
    "class counter": ("class A:\n n = 0\ndef f(x):\n A.n += 1\n return A().n * x[0]", "A.n", 1),
    "counters in containers": ("L, D = [0], {'n': 0}\ndef f(x):\n L[0] += 1; D['n'] += 1\n return x[0]", "L, D", 1),
    "defaultdict": ("D = collections.defaultdict(int)\ndef f(x):\n D['n'] += 1\n return x[0]", "dict(D)", 2, "", ""),
    "history": (MODEL + "def f(x):\n loss = x @ x\n model.history.append(loss)\n return loss", "model.history", 1, ""),
    "nested history": (
        "H = {'x': []}\ndef f(x):\n H['x'].append((x.copy(), {'v': float(x[0])}, 'text'))\n return x[0]",
        "H",
        1,
        "H['x'] = []",
    ),
    "history +=": (MODEL + "def f(x):\n model.history += [x[0]]\n return x[0]", "model.history", 2),
    "bounded history": ("H = collections.deque(maxlen=2)\ndef f(x):\n H.append(x[0])\n return x[0]", "list(H)", 1, ""),
    "last of a history": ("H = [1.0]\ndef f(x):\n H.append(H[-1] * 2)\n return x[0]", "H", 1, ""),
    "last value": (MODEL + "def f(x):\n model.last = x * 2\n return model.last.sum()", "model.last", 1),
    "best so far": (
        "BEST = np.inf\ndef f(x):\n global BEST\n if x[0] < BEST: BEST = float(x[0])\n return x[0]",
        "BEST",
        2,
    ),
    "scratch": (MODEL + "def f(x):\n model.w[:] = x * x\n return model.w.sum()", "model.w", 1),
    "running mean": (MODEL + "def f(x):\n model.w *= 0.5\n model.w += 1\n return model.w @ x", "model.w", 1),
    "swap": (
        "A, B = np.ones(3), np.zeros(3); first = A\ndef f(x):\n global A, B\n A, B = B, A\n return A @ x",
        "A is first",
        1,
    ),
    "view and base": ("W = np.ones(4); V = W[1:]\ndef f(x):\n W[1] += 1\n return V @ x", "W", 1),
    "stored view": ("W = np.ones(4)\ndef f(x):\n global V\n V = W[1:]\n return V @ x", "W", 1, "V[0] = 5"),
    "made on first use": (
        MODEL + "def f(x):\n if not hasattr(model, 'z'): model.z = np.zeros(3)\n model.z += 1\n return model.z @ x",
        "model.z",
        2,
    ),
    "cached property": (
        "class A:\n k = 2.0\n @functools.cached_property\n def w(self): return self.k * np.ones(3)\n"
        "a = A()\nf = lambda x: a.w @ x",
        "vars(a)",
        2,
        "A.k = 3.0",
    ),
    "cache in a dict": ("C = {}\ndef f(x):\n if 3 not in C: C[3] = np.arange(3.0)\n return C[3] @ x", "C", 2),
    "pop": ("L = [1.0, 2.0, 3.0]\nf = lambda x: L.pop() * x[0]", "L", 2),
    "delete": (MODEL + "def f(x):\n model.z = x[0]\n v = model.z\n del model.z\n return v", "list(vars(model))", 1),
    "setter": (
        "class A:\n v = property(lambda s: s._v, lambda s, v: setattr(s, '_v', 2 * v))\n"
        "a = A()\ndef f(x):\n a.v = x[0]\n return a.v",
        "vars(a)",
        1,
    ),
    "__setattr__": (
        "class A:\n def __setattr__(s, k, v): super().__setattr__(k, 2 * v)\na = A()\ndef f(x):\n a.v = x[0]\n return a.v",
        "vars(a)",
        1,
    ),
    "stored object": (
        "class R:\n def __init__(s, v): s.v = [v]\nH = []\ndef f(x):\n H.append(R(x[0]))\n return x[0]",
        "[r.v for r in H], len(set(H))",
        1,
    ),
    "two lists become one": (
        "A, B = [1.0], [1.0]\ndef f(x):\n A[0] = A[0] + 1\n return B[0] * x[0]",
        "A, B",
        2,
        "B = A",
    ),
    "in a branch not taken": ("N = 0\ndef f(x):\n global N\n N += 1\n return x[0] if N % 2 else x[1]", "N", 2, "", ""),
}  # fmt: skip


@pytest.mark.parametrize("name", LOADED)
def test_arrays_and_floats_are_loaded_on_each_call(name):
    source, *changes = LOADED[name]
    compiled, warned = compare(source, changes)
    assert not [str(w.message) for w in warned]
    assert compiled.cache_info().traces == 1


@pytest.mark.parametrize("name", GUARDED)
def test_other_state_is_guarded(name):
    source, *changes = GUARDED[name]
    compiled, warned = compare(source, [step for change in changes for step in (change, "")])
    assert not [str(w.message) for w in warned]
    assert compiled.cache_info().traces == 1 + len(changes)


@pytest.mark.parametrize("name", UNWATCHED)
def test_what_cannot_be_watched_is_traced_on_every_call(name):
    source, *changes = UNWATCHED[name]
    _, warned = compare(source, changes)
    assert len(warned) == 1 and "every call" in str(warned[0].message) and warned[0].filename == "<cell>"


@pytest.mark.parametrize("name", EFFECTS)
def test_side_effects_happen_once_per_call(name):
    source, state, traces, *changes = EFFECTS[name]
    compiled, warned = compare(source, changes, state)
    assert not [str(w.message) for w in warned]
    assert compiled.cache_info().traces == traces


OBJECT = "s = types.SimpleNamespace(a=np.ones(3), b=np.ones(3), table=np.ones((3, 2)))\n"


STATE = {
    "arrays that become one": (
        "A, B = np.ones(3), np.ones(3)\nf = lambda x: x[0] * (1 + (A is B))",
        ["B = A", "B = A.copy()"],
    ),
    "lists that become one": ("A, B = [1], [1]\nf = lambda x: x[0] * (1 + (A is not B))", ["B = A"]),
    "a tuple as a default": ("T = 1, 2\ng = lambda t=T: t is T\nf = lambda x: x[0] * g()", ["T = 1, 3"]),
    "equal ranges": ("R = range(0, 3, 2)\nf = lambda x: x[0] * R.stop", ["R = range(0, 4, 2)"]),
    "a longer deque": (
        "D = collections.deque([1.0, 2.0], 2)\ndef f(x):\n D.append(5.0)\n return x[0] * sum(D)",
        ["D = collections.deque([1.0, 2.0], 3)"],
    ),
    "another factory": (
        "D = collections.defaultdict(float)\nf = lambda x: x[0] * D.pop('k', D['k'])",
        ["D.default_factory = lambda: 3.0"],
    ),
    "vectorize": ("g = np.vectorize(lambda v: v)\nf = lambda x: g(x).sum()", ["g.pyfunc = lambda v: v * v"]),
    "numba's loop": (
        "import numba\ng = numba.vectorize(['f8(f8)'])(lambda v: 0 if v < 1 else v)\nf = lambda x: g(x) @ x + g(2)",
        [],
    ),
    "numba's signature": (
        "import numba\ng = numba.njit('i8(f8)')(lambda v: 3 * v)\nf = lambda x: g(x[0]) * x[1]",
        [],
    ),
    "two stored views": (
        OBJECT + "def f(x):\n before, y = s.b @ x, np.ones(3) * 2\n s.a, s.b = y[:], y[::-1]\n return before",
        ["s.a[0] = 5"],
    ),
    "a stored row": (
        OBJECT + "def f(x):\n s.row = s.table[np.argmax(x)]\n return x @ s.table[:, 0]",
        ["s.row[0] = 5"],
    ),
    "a stored generator": (
        OBJECT + "s.k = 1.0\ndef f(x):\n s.draws = np.random.default_rng(0)\n return x[0] * s.k",
        ["s.k = s.draws.random()"] * 2,
    ),
    "a stored closure": (
        OBJECT
        + "s.k = 1.0\ndef f(x):\n seen = []\n s.g = lambda: seen.append(0) or len(seen)\n return x[0] * s.k",
        ["s.k = s.g()"] * 2,
    ),
}


@pytest.mark.parametrize(("source", "changes"), STATE.values(), ids=STATE)
def test_captured_state(source, changes):
    compare(source, changes)


def test_a_view_of_a_changed_dict_is_refused():
    world = cell("D = {'k': 1.0}\nV = D.values()\ndef f(x):\n D['k'] += 1\n return x * sum(V)")
    with pytest.raises(fad.UnsupportedError, match="changed"):
        fad.jit(world["f"], backend="numpy")(1.0)
