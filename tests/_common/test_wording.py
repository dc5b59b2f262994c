import pytest

from dagnorm._common.wording import argument, format_number, naming_flags


@pytest.mark.parametrize(
    ("given", "library", "command"),
    [
        (["sheet"], "sheet", "--sheet"),
        (["header", False], "header=False", "--no-header"),
        (["y_range", (0, 1)], "y_range=(0, 1)", "--y-range 0 1"),
        (["ignore", ["my id"]], "ignore=['my id']", "--ignore 'my id'"),
        (["random_state", 0], "random_state=0", "--seed 0"),
    ],
)
def test_the_library_names_arguments_and_a_command_flags(given, library, command):
    with naming_flags():
        assert argument(*given) == command
    assert argument(*given) == library


def test_numbers_read_as_people_write_them():
    values = [149060.4, 8.3, -0.004123, 999.96, 0, -0.0, 100, 2e-9]
    assert " ".join(map(format_number, values)) == "149,060 8.3 -0.00412 1,000 0 0 100 2e-09"
