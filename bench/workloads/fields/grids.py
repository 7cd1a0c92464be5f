"""Stencil and weather kernels, written with loops and slices."""

import math

import numpy as np

from .registry import program


@program
def aquifer(rng, size):
    """Groundwater: alternating-direction implicit steps, with a vectorised sweep in each direction."""

    def sweep(old, new, p, q, mu):
        n = old.shape[0]
        a, b = -mu / 2, 1 + mu
        new[0, 1:-1] = 1.0
        p[1:-1, 0] = 0.0
        q[1:-1, 0] = new[0, 1:-1]
        for j in range(1, n - 1):
            pivot = a * p[1:-1, j - 1] + b
            p[1:-1, j] = -a / pivot
            source = -a * old[j, :-2] + (1 + 2 * a) * old[j, 1:-1] - a * old[j, 2:]
            q[1:-1, j] = (source - a * q[1:-1, j - 1]) / pivot
        new[n - 1, 1:-1] = 1.0
        for j in range(n - 2, 0, -1):
            new[j, 1:-1] = p[1:-1, j] * new[j + 1, 1:-1] + q[1:-1, j]

    def f(head, steps):
        u = head.copy()
        v, p, q = (np.zeros(u.shape) for _ in range(3))
        for _ in range(steps):
            sweep(u, v, p, q, 0.4)
            sweep(v.T, u.T, p, q, 0.3)
        return np.mean((u - 1) ** 2)

    n = size(60)
    return f, rng.uniform(0, 2, (n, n)), size(25)


@program
def photonics(rng, size):
    """Photonics: finite differences in the time domain, with a pulse that ends and a detector."""

    class Yee:
        def __init__(self, permittivity):
            self.shape = permittivity.shape
            self.gain = 0.5 / permittivity
            self.ez = np.zeros(self.shape)
            self.hx = np.zeros(self.shape)
            self.hy = np.zeros(self.shape)
            self.time = 0

        def step(self):
            self.hx[:, :-1] -= 0.5 * np.diff(self.ez, axis=1)
            self.hy[:-1, :] += 0.5 * np.diff(self.ez, axis=0)
            curl = self.hy[1:, 1:] - self.hy[:-1, 1:] - self.hx[1:, 1:] + self.hx[1:, :-1]
            self.ez[1:, 1:] += self.gain[1:, 1:] * curl
            if self.time < 60:
                self.ez[self.shape[0] // 4, self.shape[1] // 2] += math.exp(-(((self.time - 5) / 10) ** 2))
            self.time += 1

    def f(permittivity, steps):
        grid = Yee(permittivity)
        trace = []
        while grid.time < steps:
            grid.step()
            if grid.time % 2 == 0:
                trace.append(grid.ez[-2, 1:-1].copy())
        return np.sum(np.array(trace) ** 2) / len(trace)

    n = size(40)
    return f, rng.uniform(1, 2, (n, n)), size(2200)


@program
def column(rng, size):
    """Weather: implicit vertical advection on a staggered grid, level by level."""

    def advect(tendency, u, w, dt):
        levels = u.shape[2]
        c = np.ndarray(u.shape, dtype=u.dtype)
        d = np.ndarray(u.shape, dtype=u.dtype)
        for k in range(levels):
            below = -0.125 * (w[1:, :, k] + w[:-1, :, k])
            above = 0.125 * (w[1:, :, k + 1] + w[:-1, :, k + 1])
            rhs = u[:, :, k] / dt + tendency[:, :, k]
            if k == 0:
                scale = 1.0 / (1 / dt - above)
                c[:, :, k] = above * scale
                d[:, :, k] = (rhs - above * (u[:, :, k + 1] - u[:, :, k])) * scale
            elif k == levels - 1:
                rhs -= below * (u[:, :, k - 1] - u[:, :, k])
                d[:, :, k] = (rhs - d[:, :, k - 1] * below) / (1 / dt - below - c[:, :, k - 1] * below)
            else:
                rhs -= below * (u[:, :, k - 1] - u[:, :, k]) + above * (u[:, :, k + 1] - u[:, :, k])
                scale = 1.0 / (1 / dt - below - above - c[:, :, k - 1] * below)
                c[:, :, k] = above * scale
                d[:, :, k] = (rhs - d[:, :, k - 1] * below) * scale
        for k in range(levels - 1, -1, -1):
            level = d[:, :, k] if k == levels - 1 else d[:, :, k] - c[:, :, k] * level  # noqa: F821
            tendency[:, :, k] = (level - u[:, :, k]) / dt

    def f(w, wind, steps):
        u, tendency = wind.copy(), np.zeros_like(wind)
        for _ in range(steps):
            tendency[...] = -0.01 * u
            advect(tendency, u, w, 0.5)
            u += 0.5 * tendency
        return u.var()

    n, levels = size(16), size(60)
    return f, rng.normal(size=(n + 1, n, levels + 1)), rng.normal(size=(n, n, levels)), size(20)


@program
def tracers(rng, size):
    """Oceanography: flux-limited fourth-order horizontal diffusion of a dict of fields, with periodic halos."""

    def exchange(field, halo=2):
        field[:halo], field[-halo:] = field[-2 * halo : -halo], field[halo : 2 * halo]
        field[:, :halo], field[:, -halo:] = field[:, -2 * halo : -halo], field[:, halo : 2 * halo]

    def diffuse(a, out, coefficient):
        for k in range(a.shape[2]):
            s = a[..., k]
            lap = 4 * s[1:-1, 1:-1] - (s[2:, 1:-1] + s[:-2, 1:-1] + s[1:-1, 2:] + s[1:-1, :-2])
            fx = lap[1:, 1:-1] - lap[:-1, 1:-1]
            fx[fx * (s[2:-1, 2:-2] - s[1:-2, 2:-2]) > 0] = 0
            fy = lap[1:-1, 1:] - lap[1:-1, :-1]
            fy = np.where(fy * (s[2:-2, 2:-1] - s[2:-2, 1:-2]) > 0, 0, fy)
            out[2:-2, 2:-2, k] = s[2:-2, 2:-2] - coefficient * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])

    def f(coefficient, heat, salt, steps):
        now = {"heat": heat.copy(), "salt": salt.copy()}
        then = {name: np.zeros_like(field) for name, field in now.items()}
        for _ in range(steps):
            for name in now:
                exchange(now[name])
                diffuse(now[name], then[name], coefficient)
            now, then = then, now
        return sum(np.square(field[2:-2, 2:-2]).mean() for field in now.values())

    n = size(20)
    shape = (n + 4, n + 4, size(30))
    return f, rng.uniform(0.002, 0.01, (n, n)), rng.normal(size=shape), rng.normal(size=shape), size(36)


@program
def cavity(rng, size):
    """Fluid dynamics: flow in a lid-driven cavity, with a pressure solve that stops on its residual."""

    def pressure(p, b, h):
        for sweep in range(40):
            old = p.copy()
            p[1:-1, 1:-1] = (old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - h**2 * b) / 4
            p[:, -1] = p[:, -2]
            p[0, :] = p[1, :]
            p[:, 0] = p[:, 1]
            p[-1, :] = 0
            if sweep >= 5 and np.abs(p - old).max() < 1e-3:
                break

    def f(lid, steps, nu=0.1, dt=0.002):
        n = lid.size
        h = 2 / (n - 1)
        u, v, p = np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))
        inner = np.s_[1:-1, 1:-1]
        ddx = lambda a: (a[1:-1, 2:] - a[1:-1, :-2]) / (2 * h)
        ddy = lambda a: (a[2:, 1:-1] - a[:-2, 1:-1]) / (2 * h)
        for _ in range(steps):
            b = (ddx(u) + ddy(v)) / dt - ddx(u) ** 2 - 2 * ddy(u) * ddx(v) - ddy(v) ** 2
            pressure(p, b, h)
            un, vn = u.copy(), v.copy()
            for new, old, slope in ((u, un, ddx(p)), (v, vn, ddy(p))):
                lap = (
                    old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1] - 4 * old[inner]
                ) / h**2
                new[inner] = old[inner] + dt * (
                    nu * lap - un[inner] * ddx(old) - vn[inner] * ddy(old) - slope
                )
            u[-1, :] = lid
        return 0.5 * np.sum(u[inner] ** 2 + v[inner] ** 2)

    return f, rng.uniform(0.8, 1.2, size(31)), size(200)
