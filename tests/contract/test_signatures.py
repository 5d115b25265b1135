"""A public function passes its arguments to its operator by position, so their names must agree."""

import inspect

import pytest

import ssm_cuda
from ssm_cuda._core.operator import OPERATORS, Operator

NAMES = [name for name in OPERATORS if name in ssm_cuda.__all__]


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_reaches_the_operator_under_its_name(name, monkeypatch):
    function, schema = getattr(ssm_cuda, name), OPERATORS[name].schema
    parameters = inspect.signature(function).parameters
    only_in_python = {"out", "return_final_state"} - set(schema.names)
    assert [p for p in parameters if p not in only_in_python] == list(schema.names)
    assert list(parameters) == list(inspect.signature(getattr(ssm_cuda.reference, name)).parameters)

    # The function converts these before it passes them on.
    converted = {"activation", "discretization", "A_form", "pairing"}
    converted |= {"dt"} if "gamma" in name else set()
    given = {key: object() for key in schema.names if key not in converted}
    calls = []
    monkeypatch.setattr(Operator, "__call__", lambda self, *args, **keywords: calls.append(args))
    function(**given)
    passed = dict(zip(schema.names, *calls, strict=True))
    assert {key: passed[key] for key in given} == given

    defaults = dict(schema.Arguments._field_defaults)
    assert defaults.pop("return_final_state", True)  # Unlike a function, it gives every result.
    assert all(parameters[key].default == defaults[key] for key in defaults.keys() - converted)
