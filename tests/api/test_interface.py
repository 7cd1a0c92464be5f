"""The public names and signatures, which never change, and the page that lists them."""

import inspect
import pathlib
import re

import pytest

import fad

PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
MODULES = [fad, fad.tree, fad.optim, fad.nn, fad.nn.init, fad.random, fad.distributed, fad.testing]

# A later release may add parameters after these, with defaults.
SIGNATURES = """
jit(f, *, donate_argnums=(), static_argnums=(), backend=None)
to_device(tree, device='cuda')
to_host(tree)
grad(f, argnums=0, has_aux=False, *, backend=None)
value_and_grad(f, argnums=0, has_aux=False, *, backend=None)
jacfwd(f, argnums=0, has_aux=False, *, backend=None)
jacrev(f, argnums=0, has_aux=False, *, backend=None)
jacobian(f, argnums=0, has_aux=False, *, backend=None)
hessian(f, argnums=0, has_aux=False, *, backend=None)
backward(f, *, has_aux=False, donate=False, backend=None)
hvp(f, *, backend=None)
jvp(f, primals, tangents, has_aux=False, *, backend=None)
vjp(f, *primals, has_aux=False, backend=None)
vmap(f, in_axes=0, out_axes=0, *, backend=None)
scan(f, init, xs=None, length=None, reverse=False)
fori_loop(lo, hi, body, init)
while_loop(test, body, init)
cond(pred, yes, no, *operands)
stop_gradient(tree)
checkpoint(f, *, backend=None)
custom_jvp(f, nondiff_argnums=())
custom_vjp(f, nondiff_argnums=())
save(path, tree)
load(path, like=None, *, strict=True)
tree.map(f, tree, *rest)
tree.leaves(tree)
tree.ravel(tree)
GradBuffer.like(params, *, reduction='sum', mode=<Mode.ACCUMULATE: 'accumulate'>, dtype=None, sparse=None)
GradBuffer.accumulate(self, grads, weight=1.0, *, skip_nonfinite=False)
GradBuffer.zero(self, set_to_none=False, only=None)
GradBuffer.with_mode(self, mode)
GradBuffer.scale(self, c)
GradBuffer.clip(self, max_norm, only=None)
GradBuffer.norm(self, only=None)
optim.sgd(lr=0.001, *, momentum=0, nesterov=False, weight_decay=0)
optim.adam(lr=0.001, *, betas=(0.9, 0.999), eps=1e-08, weight_decay=0, amsgrad=False)
optim.adamw(lr=0.001, *, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False)
optim.rmsprop(lr=0.01, *, alpha=0.99, eps=1e-08, weight_decay=0, momentum=0, centered=False)
optim.Optimiser.init(self, params, only=None, *, carry=False)
optim.Optimiser.update(self, params, state, grads, *, lr=None)
optim.Optimiser.step(self, params, state, buf, *, set_to_none=False, keep=False, lr=None, donate=False)
nn.conv2d(x, w, b=None, stride=1, padding=0, dilation=1, groups=1)
nn.max_pool2d(x, size, stride=None, padding=0)
nn.cross_entropy(logits, labels, *, axis=1, reduction='mean', ignore_index=-100)
nn.dropout(x, p=0.5, training=True, *, key)
nn.batch_norm(x, mean, var, weight=None, bias=None, training=False, momentum=0.1, eps=1e-05)
random.key(seed)
random.split(key, num=2)
random.uniform(key, shape=None, dtype=<class 'numpy.float64'>, low=0.0, high=1.0)
random.normal(key, shape=(), dtype=<class 'numpy.float64'>)
random.bernoulli(key, p=0.5, shape=None)
distributed.allreduce(buf, comm=None)
distributed.broadcast(tree, root=0, comm=None)
testing.check_grads(f, args, order=2, *, argnums=None, rtol=None, atol=None, backend='numpy')
"""


@pytest.mark.parametrize("line", SIGNATURES.strip().splitlines(), ids=lambda line: line.partition("(")[0])
def test_signatures(line):
    name, _, expected = line.partition("(")
    function = fad
    for part in name.split("."):
        function = getattr(function, part)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert re.match(re.escape(f"({expected[:-1]}") + "[,)]", str(inspect.Signature(parameters)))


@pytest.mark.parametrize("module", MODULES[1:], ids=lambda module: module.__name__)
def test_the_page_lists_just_the_public_names_of_a_module(module):
    (row,) = re.findall(rf"^\| `{module.__name__}` \|(.*?)\|", PAGE, re.M)
    submodules = {name for name in module.__all__ if inspect.ismodule(getattr(module, name))}
    assert set(re.findall(r"`(\w+)", row)) == set(module.__all__) - submodules


def test_the_page_lists_every_name_of_the_package():
    assert set(fad.__all__) <= set(re.findall(r"`(?:with )?(?:fad\.)?(\w+)", PAGE))
    public = [getattr(module, name) for module in MODULES for name in module.__all__]
    assert {item for item in public if inspect.ismodule(item)} == set(MODULES[1:])
    assert all(item.__doc__ for item in public)


def test_errors_are_also_the_builtins_that_the_page_says():
    rows = re.findall(r"^\| ((?:`\w+Error`(?:, )?)+) \| (.*?) \|", PAGE, re.M)
    listed = {
        name: re.findall(r"`([\w.]+)`", bases) for names, bases in rows for name in re.findall(r"\w+", names)
    }
    assert set(listed) == {name for name in fad.__all__ if name.endswith("Error")} - {"FadError"}
    for name, bases in listed.items():
        ancestors = {base.__name__ for base in getattr(fad, name).__mro__[1:]}
        assert bases and {"FadError", *(base.rpartition(".")[2] for base in bases)} <= ancestors


def test_decorators_keep_signatures_for_a_type_checker(monkeypatch):
    api, tests = pytest.importorskip("mypy.api"), pathlib.Path(__file__).parent
    monkeypatch.chdir(tests.parents[1])
    report, errors, status = api.run([str(tests / "typing_checks.py")])
    assert status == 0, report + errors
