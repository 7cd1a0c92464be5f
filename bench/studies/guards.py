"""Times the guards on captured state that a compiled function checks on each call."""

import timeit

import fad

SOURCE = """
class Settings: pass
settings = Settings()
{globals}
{attributes}
def guarded(x): return x * ({total})
def bare(x): return x * 3
"""


def microseconds(function):
    return min(timeit.repeat(lambda: function(1.0), number=20_000, repeat=25)) / 20_000 * 1e6


def main():
    """Ten globals, an object, its class and eight of its attributes make 20 guards."""
    names = [f"N{i}" for i in range(10)] + [f"settings.n{i}" for i in range(8)]
    assignments = [f"{name} = {1000 + i}" for i, name in enumerate(names)]
    namespace = {"__name__": "guards"}
    text = {"globals": "\n".join(assignments[:10]), "attributes": "\n".join(assignments[10:])}
    exec(SOURCE.format(total=" + ".join(names), **text), namespace)
    guarded, bare = (microseconds(fad.grad(namespace[name])) for name in ("guarded", "bare"))
    print(f"a call: {bare:.2f} us; with 20 guards: {guarded:.2f} us; the guards: {guarded - bare:.2f} us")


if __name__ == "__main__":
    main()
