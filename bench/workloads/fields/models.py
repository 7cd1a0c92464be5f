"""Simulations and estimators that keep their state in objects, dicts and lists, or that use numba."""

import math
from collections import deque, namedtuple
from itertools import combinations, pairwise

import numba
import numpy as np
from numba.experimental import jitclass

from .registry import program


@program
def tomography(rng, size):
    """Medical imaging: a projector in numba, parallel over the angles, with linear interpolation."""

    @numba.njit(parallel=True, fastmath=True)
    def project(image, angles):
        n = image.shape[0]
        sinogram = np.zeros((angles.size, n))
        centre = (n - 1) / 2
        for a in numba.prange(angles.size):
            c, s = math.cos(angles[a]), math.sin(angles[a])
            for i in range(n):
                for j in range(n):
                    t = centre + (i - centre) * c + (j - centre) * s
                    cell = math.floor(t)
                    if 0 <= cell < n - 1:
                        sinogram[a, cell] += (1 - (t - cell)) * image[i, j]
                        sinogram[a, cell + 1] += (t - cell) * image[i, j]
        return sinogram

    def f(image, angles, counts):
        expected = 100 * np.exp(-project(image, angles))
        return np.sum(expected - counts * np.log(expected))

    n, views = size(48), size(45)
    return f, rng.uniform(0, 0.05, (n, n)), np.linspace(0.1, 3.1, views), rng.poisson(40, (views, n))


@program
def thermostat(rng, size):
    """Control engineering: a PID controller as a jitclass, with saturation and anti-windup."""

    @jitclass([(name, numba.float64) for name in ("kp", "ki", "kd", "integral", "previous")])
    class Controller:
        def __init__(self, kp, ki, kd):
            self.kp, self.ki, self.kd = kp, ki, kd
            self.integral = 0.0
            self.previous = 0.0

        def update(self, error, dt):
            slope = (error - self.previous) / dt
            self.previous = error
            power = self.kp * error + self.ki * self.integral + self.kd * slope
            if power > 5.0:
                return 5.0
            if power < 0.0:
                return 0.0
            self.integral += error * dt
            return power

    def f(gains, setpoints, outside, dt=0.1):
        controller = Controller(gains[0], gains[1], gains[2])
        room, cost = 18.0, 0.0
        for target, ambient in zip(setpoints, outside, strict=True):
            power = controller.update(target - room, dt)
            room += dt * (power - 0.2 * (room - ambient))
            cost += abs(target - room) + 0.01 * power**2
        return cost / len(setpoints)

    t = np.arange(size(10_000))
    return f, np.array([2.0, 0.4, 0.05]), 19.0 + 3 * (t // 200 % 2), 10 + rng.normal(size=t.size)


@program
def epidemic(rng, size):
    """Epidemiology: a renewal equation on a growing list, a dict of state, and lockdowns with hysteresis."""

    def f(theta, interval, reported):
        params = dict(zip(("r0", "damping", "waning"), theta, strict=True))
        state = {"susceptible": 1.0, "locked": False, "days_locked": 0}
        cases = [1e-3] * len(interval)
        loss = 0
        for day in range(len(reported)):
            force = sum(w * cases[-lag] for lag, w in enumerate(interval, start=1))
            if state["locked"]:
                force *= params["damping"]
                state["days_locked"] += 1
            cases.append(state["susceptible"] * -math.expm1(-params["r0"] * force))
            state["susceptible"] += params["waning"] * (1 - state["susceptible"]) - cases[-1]
            if cases[-1] > 0.01:
                state["locked"] = True
            elif cases[-1] < 0.004:
                state["locked"] = False
            if day % 7 != 6:
                loss += (math.log(cases[-1]) - math.log(reported[day])) ** 2
        return loss / len(reported) + 1e-3 * state["days_locked"] + max(cases)

    return f, np.array([1.6, 0.6, 0.02]), [0.1, 0.3, 0.3, 0.2, 0.1], rng.uniform(0.002, 0.01, size(5000))


@program
def neuron(rng, size):
    """Neuroscience: a noisy integrate-and-fire cell, with a refractory time and interpolated spike times."""

    def f(p, current, dt=0.1):
        tau, resistance, threshold, noise = p
        generator = np.random.default_rng(7)
        v, rest, spikes = 0.0, 0, []
        for step, drive in enumerate(current):
            kick = generator.normal()
            if rest > 0:
                rest -= 1
                continue
            new = v + dt * (resistance * drive - v) / tau + noise * math.sqrt(dt) * kick
            if new >= threshold:
                spikes.append(dt * (step + (threshold - v) / (new - v)))
                new, rest = 0.0, 5
            v = new
        if len(spikes) < 2:
            return v
        gaps = np.diff(spikes)
        return gaps.std() / gaps.mean()

    return f, np.array([2.0, 1.5, 1.0, 0.05]), rng.uniform(0.8, 1.4, size(20_000))


@program
def cluster(rng, size):
    """Astronomy: a leapfrog integration over a list of bodies, pair by pair."""

    class Body:
        def __init__(self, mass, position, velocity):
            self.mass = mass
            self.position = position.copy()
            self.velocity = velocity.copy()

        @property
        def kinetic(self):
            return 0.5 * self.mass * self.velocity.dot(self.velocity)

    def f(masses, positions, velocities, steps, dt=1e-3):
        bodies = [Body(*row) for row in zip(masses, positions, velocities, strict=True)]
        for _ in range(steps):
            for a, b in combinations(bodies, 2):
                gap = b.position - a.position
                pull = dt * gap / (np.linalg.norm(gap) ** 2 + 0.05) ** 1.5
                a.velocity += b.mass * pull
                b.velocity -= a.mass * pull
            for body in bodies:
                body.position += dt * body.velocity
        return sum(body.kinetic for body in bodies)

    return f, rng.uniform(0.5, 1.5, 4), rng.normal(size=(4, 3)), 0.3 * rng.normal(size=(4, 3)), size(2100)


@program
def seismic(rng, size):
    """Seismology: rays shot through layers, each found by Newton's method in a `while` with an `else`."""
    Ray = namedtuple("Ray", "offset slope time")

    def shoot(p, speeds, depths):
        offset = slope = time = 0.0
        for speed, (top, bottom) in zip(speeds, pairwise(depths), strict=True):
            cosine = math.sqrt(1 - (p * speed) ** 2)
            offset += 2 * (bottom - top) * p * speed / cosine
            slope += 2 * (bottom - top) * speed / cosine**3
            time += 2 * (bottom - top) / (speed * cosine)
        return Ray(offset, slope, time)

    def travel_time(distance, speeds, depths):
        limit = 1 / max(speeds)
        p, tries = 0.5 * limit, 0
        while tries < 50:
            ray = shoot(p, speeds, depths)
            if math.isclose(ray.offset, distance, rel_tol=1e-13):
                break
            p = min(p - (ray.offset - distance) / ray.slope, 0.5 * (p + limit))
            tries += 1
        else:
            raise RuntimeError(f"no ray reaches {distance}")
        return ray.time

    def f(speeds, depths, distances, picks):
        residuals = [travel_time(x, speeds, depths) - t for x, t in zip(distances, picks, strict=True)]
        return math.fsum(r * r if abs(r) < 1 else 2 * abs(r) - 1 for r in residuals)

    n = size(500)
    return f, np.linspace(1.5, 4, 8), np.arange(9) * 0.5, rng.uniform(0.5, 6, n), rng.normal(3.5, 1, n)


@program
def warehouse(rng, size):
    """Operations research: an order-up-to policy, with orders in a queue and lost sales."""

    def f(levels, demand, lead=3):
        pipeline = deque([5.0] * lead)
        stock = 20.0
        costs = {"holding": 0.0, "shortage": 0.0, "orders": 0.0}
        for day, wanted in enumerate(demand):
            _, weekday = divmod(day, 7)
            stock += pipeline.popleft()
            sold = min(stock, wanted)
            stock -= sold
            costs["shortage"] += 4.0 * (wanted - sold)
            costs["holding"] += 0.1 * stock
            order = max(0.0, levels[weekday] - stock - sum(pipeline)) if weekday < 5 else 0.0
            if order:
                costs["orders"] += 2.0 + 0.5 * order
            pipeline.append(order)
        return sum(costs.values()) / len(demand)

    return f, rng.uniform(22, 30, 7), rng.gamma(5.0, 1.0, size(10_000))


@program
def tracking(rng, size):
    """Navigation: a Kalman filter that gates outliers, then a smoother that walks its lists backwards."""

    def f(log_noise, fixes, dt=0.5):
        move = np.array([[1, 0, dt, 0], [0, 1, 0, dt], [0, 0, 1, 0], [0, 0, 0, 1]])
        see = np.eye(2, 4)
        q, r = np.diag(np.exp(log_noise[:4])), np.diag(np.exp(log_noise[4:]))
        x, p = np.zeros(4), np.eye(4)
        history = []
        for z in fixes:
            x_prior, p_prior = move @ x, move @ p @ move.T + q
            x, p = x_prior, p_prior
            if not np.isnan(z).any():
                innovation = z - see @ x
                s = see @ p @ see.T + r
                if innovation @ np.linalg.solve(s, innovation) < 16:
                    gain = p @ see.T @ np.linalg.inv(s)
                    x = x + gain @ innovation
                    p = (np.eye(4) - gain @ see) @ p
            history.append((x, p, x_prior, p_prior))
        smooth, roughness = x, 0.0
        for t in reversed(range(len(history) - 1)):
            x, p, _, _ = history[t]
            _, _, x_prior, p_prior = history[t + 1]
            earlier = x + p @ move.T @ np.linalg.solve(p_prior, smooth - x_prior)
            roughness += math.hypot(*(smooth - earlier)[2:])
            smooth = earlier
        return roughness

    n = size(1500)
    fixes = np.cumsum(0.3 * rng.normal(size=(n, 2)), axis=0)
    fixes[rng.random(n) < 0.05] += 30
    fixes[rng.random(n) < 0.1] = np.nan
    return f, np.log([0.1, 0.1, 0.05, 0.05, 0.3, 0.3]), fixes


@program
def folding(rng, size):
    """Molecular biology: the partition function of an RNA's pairings, in a table made of lists."""
    pairs = {"AU": 0, "UA": 0, "CG": 1, "GC": 1, "GU": 2, "UG": 2}

    def f(energies, sequence):
        n = len(sequence)
        weight = [math.exp(-e / 0.616) for e in energies]
        z = [[1.0] * (n + 1) for _ in range(n + 1)]
        for span in range(5, n + 1):
            for i in range(n - span + 1):
                j = i + span
                total = z[i][j - 1]
                for k in range(i, j - 4):
                    kind = pairs.get(sequence[k] + sequence[j - 1])
                    if kind is not None:
                        total += z[i][k] * z[k + 1][j - 1] * weight[kind]
                z[i][j] = total
        return -0.616 * math.log(z[0][n])

    return f, np.array([-0.9, -1.5, -0.4]), "".join(rng.choice(list("ACGU"), size(100)))
