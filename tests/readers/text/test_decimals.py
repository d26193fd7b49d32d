"""Numbers in text files, against Python's own reading."""

import decimal

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st


def assert_read_as_python_does(read, fields):
    found = np.array(read("\n".join(fields), header=False).rows, float)[:, 0]
    expected = np.array([float(field) for field in fields])
    assert [fields[index] for index in np.flatnonzero(found.view(np.int64) != expected.view(np.int64))] == []


@settings(max_examples=25)
@given(
    st.lists(
        st.floats(allow_nan=False).map(repr)
        | st.floats(allow_nan=False).map("{:.25E}".format)
        | st.from_regex(r"[-+]?([0-9]{1,25}\.?[0-9]{0,25}|\.[0-9]{1,25})([eE][-+]?[0-9]{1,6})?", fullmatch=True),
        min_size=1,
        max_size=20,
    )
)
def test_any_number_is_rounded_as_python_does(read, fields):
    assert_read_as_python_does(read, fields)


def test_doubles_of_every_size_and_the_middles_between_them(read):
    rng = np.random.default_rng(0)
    doubles = rng.integers(0, 0x7FE << 52, 8000).view(np.float64).tolist() + (rng.normal(size=4000) / 100).tolist()
    fields = [form(value) for value in doubles for form in (repr, "{:.18e}".format, "{:.6g}".format, "{:.21f}".format)]
    with decimal.localcontext(prec=800):
        for value in doubles:
            middle = (decimal.Decimal(value) + decimal.Decimal(np.nextafter(value, np.inf))) / 2
            fields += [f"{middle:.18e}", f"{middle:.16e}"]
    ties = [(2**53 + 2 * odd + 1) << shift for odd in range(4) for shift in range(10)]
    fields += [str(tie + step) for tie in ties for step in (-1, 0, 1)] + [f"{2**52 + odd}.5" for odd in range(4)]
    assert_read_as_python_does(read, [*fields, "9" * 19, "1" + "0" * 19, "-0.0000000000000000000000000", "1e23"])
