"""The stored series of CHLO's special functions, against SciPy over the whole of their intervals."""

import numpy as np
import pytest
from scipy import special

from hlo_tools.formats.stablehlo.rules import chebyshev_series


def erf_inv_ratio(w):
    x = np.sqrt(-np.expm1(-w))
    return np.where(x < 0.5, special.erfinv(x), special.erfcinv(np.exp(-w) / (1 + x))) / x


def lgamma_without_roots(log):
    """Near a root the quotient would lose its digits, so there it is the mean of the derivative."""
    x = np.exp(log)
    root, (nodes, weights) = np.where(x < 1.5, 1, 2), np.polynomial.legendre.leggauss(12)
    slope = weights @ special.digamma(root + np.outer((nodes + 1) / 2, x - root)) / 2
    return np.where(abs(x - root) < 0.3, slope / (x - (3 - root)), special.gammaln(x) / ((x - 1) * (x - 2)))


REFERENCES = {
    "SCALED_ERFC": lambda t: special.erfcx(4 / t - 4) * (8 / t - 7),
    "ERF_INV_RATIO": erf_inv_ratio,
    "ERF_INV_TAIL": lambda root: erf_inv_ratio(root**2),
    "LGAMMA_WITHOUT_ROOTS": lgamma_without_roots,
    "I1E_NEAR": lambda x: special.i1e(x) * (1 + x) / x,
    "I1E_FAR": lambda t: special.i1e(1 / t) / np.sqrt(t),
}


@pytest.mark.parametrize(("bits", "tolerance"), [(32, 2.0**-25), (64, 2.0**-48)])
@pytest.mark.parametrize("name", [name for name in dir(chebyshev_series) if name.isupper()])
def test_a_series_is_accurate_on_its_interval(name, bits, tolerance):
    low, high, coefficients = getattr(chebyshev_series, name)[bits]
    x = np.linspace(low, high, 1001)[1:]
    found = np.polynomial.Chebyshev(coefficients, domain=(low, high))(x)
    np.testing.assert_allclose(found, REFERENCES[name](x), rtol=tolerance)
