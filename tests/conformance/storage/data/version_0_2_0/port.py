import numpy as np


def double_eps(cost, a, b, eps):
    kernel, v = np.exp(-cost / (2 * eps)), np.ones_like(b)
    for _ in range(1000):
        u = a / (kernel @ v)
        v = b / (kernel.T @ u)
    return u[:, None] * kernel * v
